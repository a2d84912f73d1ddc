//go:build !windows

package localfile

import (
	"io/fs"
	"os"
	"syscall"
)

// isOurs reports whether a new file would get the same owner and group.
func isOurs(file fs.FileInfo) bool {
	stat, ok := file.Sys().(*syscall.Stat_t)
	return ok && int(stat.Uid) == os.Geteuid() && int(stat.Gid) == os.Getegid()
}
