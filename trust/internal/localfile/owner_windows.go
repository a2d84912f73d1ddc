package localfile

import "io/fs"

// isOurs is false, so a new file takes its folder's ACL.
func isOurs(fs.FileInfo) bool { return false }
