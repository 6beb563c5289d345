"""Works out the typed edits that mend a finding."""
