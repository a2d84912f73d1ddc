package filewatch

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// maxLinks ends a loop of links.
const maxLinks = 40

// routes returns the folder entries that decide what the paths hold: each link
// on the way, and then the file, or the first entry that is missing.
func routes(paths []string) (entries []string) {
	for _, path := range paths {
		if absolute, err := filepath.Abs(path); err == nil {
			entries = append(entries, route(absolute)...)
		}
	}
	return entries
}

func route(path string) (links []string) {
	at, ahead := fromRoot(path)
	for len(ahead) > 0 && len(links) < maxLinks {
		at, ahead = filepath.Join(at, ahead[0]), ahead[1:]
		info, err := os.Lstat(at)
		if err != nil {
			break
		}
		if info.Mode()&fs.ModeSymlink == 0 {
			continue
		}
		target, err := os.Readlink(at)
		if err != nil {
			break
		}
		links = append(links, at)
		root, steps := fromRoot(target)
		at, ahead = filepath.Dir(at), append(steps, ahead...)
		if filepath.IsAbs(target) {
			at = root
		}
	}
	return append(links, at)
}

func fromRoot(path string) (root string, steps []string) {
	volume := filepath.VolumeName(path)
	return volume + string(filepath.Separator), strings.Split(filepath.ToSlash(path[len(volume):]), "/")
}

func isRegular(path string) bool {
	info, err := os.Lstat(path)
	return err == nil && info.Mode().IsRegular()
}
