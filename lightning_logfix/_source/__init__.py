"""The one reader of the user's source. It finds a call, in order to show it or edit it, and infers nothing from it."""
