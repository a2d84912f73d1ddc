package inspect

import (
	"os"
	"syscall"
)

// diskIsFull reports whether the folder's owner has no room there for a certificate and its key.
func diskIsFull(dir string) bool {
	var disk syscall.Statfs_t
	info, err := os.Stat(dir)
	if err == nil {
		err = syscall.Statfs(dir, &disk)
	}
	if err != nil {
		return false
	}
	free := disk.Bavail
	if owner, ok := info.Sys().(*syscall.Stat_t); ok && owner.Uid == 0 {
		free = disk.Bfree // Root may use the reserve.
	}
	// A file system without a limit gives zero as its total.
	const filesOfARotation = 2
	return disk.Blocks > 0 && free < filesOfARotation || disk.Files > 0 && disk.Ffree < filesOfARotation
}
