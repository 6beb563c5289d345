"""Works out the fix that is printed with a finding: edits to the user's code, or options to set."""
