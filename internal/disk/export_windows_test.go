package disk

import "golang.org/x/sys/windows"

// Judge checks a descriptor that Wine cannot store.
func Judge(path string, isKey bool, descriptor *windows.SECURITY_DESCRIPTOR, user string) error {
	return judge(path, map[bool]kind{false: folder, true: keyFile}[isKey], descriptor, user)
}
