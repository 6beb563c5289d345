"""Checks that the installed Lightning has the internals that LogFix relies on."""
