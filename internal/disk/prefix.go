package disk

import (
	"fmt"
	"strings"
)

// CheckPrefix refuses a start of file names that would hide them or lead out of their folder.
func CheckPrefix(prefix string) error {
	if prefix == "" || strings.HasPrefix(prefix, ".") || strings.ContainsAny(prefix, "/\\:\x00") {
		return fmt.Errorf("%q cannot start a file name; use a plain word such as my-agent", prefix)
	}
	return nil
}
