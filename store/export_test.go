package store

// Intercept runs before ahead of each file operation, and fails that with its error.
func (f *Files) Intercept(before func(operation string) error) { f.disk.Before = before }

// WithoutLinks makes the current file a copy, as on Windows.
func (f *Files) WithoutLinks() { f.links = false }
