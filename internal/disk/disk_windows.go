package disk

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/windows"
)

// HasSymlinks reports whether any user can make a symbolic link.
const HasSymlinks = false

const shareAll = windows.FILE_SHARE_READ | windows.FILE_SHARE_WRITE | windows.FILE_SHARE_DELETE

// Open opens a file for reading. Unlike os.Open, it works while the file is renamed or loses another of its names.
func Open(path string) (*os.File, error) {
	name, err := windows.UTF16PtrFromString(path)
	if err != nil {
		return nil, err
	}
	handle, err := windows.CreateFile(name, windows.GENERIC_READ, shareAll, nil, windows.OPEN_EXISTING, windows.FILE_ATTRIBUTE_NORMAL, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(handle), path), nil
}

// create gives a private file its ACL from the start, since a handle that is
// opened under the folder's ACL would outlast a later change.
func create(path string, mode fs.FileMode) (*os.File, error) {
	if mode&0o004 != 0 {
		return os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	}
	user, userErr := currentUser()
	ownerOnly, attributesErr := admitting("", user)
	name, nameErr := windows.UTF16PtrFromString(path)
	if err := cmp.Or(userErr, attributesErr, nameErr); err != nil {
		return nil, err
	}
	handle, err := windows.CreateFile(name, windows.GENERIC_WRITE, 0, ownerOnly, windows.CREATE_NEW, windows.FILE_ATTRIBUTE_NORMAL, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(handle), path), nil
}

// setMode does nothing: a mode could only set the read-only flag, which would block the next rename.
func setMode(*os.File, fs.FileMode) error { return nil }

// rename tries for two seconds, because Windows refuses while a reader holds either file open.
func rename(from, to string) error {
	source, sourceErr := windows.UTF16PtrFromString(from)
	target, err := windows.UTF16PtrFromString(to)
	if err := cmp.Or(sourceErr, err); err != nil {
		return err
	}
	for range 200 {
		err = windows.MoveFileEx(source, target, windows.MOVEFILE_REPLACE_EXISTING|windows.MOVEFILE_WRITE_THROUGH)
		if !errors.Is(err, windows.ERROR_ACCESS_DENIED) && !errors.Is(err, windows.ERROR_SHARING_VIOLATION) {
			break
		}
		time.Sleep(10 * time.Millisecond)
	}
	if err != nil {
		return &os.LinkError{Op: "rename", Old: from, New: to, Err: err}
	}
	return nil
}

// syncFolder does nothing: the rename writes through.
func syncFolder(string) error { return nil }

// CheckWritable returns nil, since only a write tells on Windows.
func CheckWritable(string) error { return nil }

// IsFull returns false, and leaves it to a failed write to tell.
func IsFull(string) bool { return false }

const (
	system, administrators = "S-1-5-18", "S-1-5-32-544"
	trustedInstaller       = "S-1-5-80-956008885-3418522649-1831038044-1853292631-2271478464"
	// These two stand for an object's owner, who is checked anyway.
	creatorOwner, ownerRights = "S-1-3-0", "S-1-3-4"

	deleteChild = 0x40
	// On a folder, the first two allow adding a file and adding a folder.
	changing windows.ACCESS_MASK = windows.FILE_WRITE_DATA | windows.FILE_APPEND_DATA | deleteChild |
		windows.DELETE | windows.WRITE_DAC | windows.WRITE_OWNER | windows.GENERIC_WRITE | windows.GENERIC_ALL
	reading windows.ACCESS_MASK = windows.FILE_READ_DATA | windows.GENERIC_READ
)

func currentUser() (string, error) {
	user, err := windows.GetCurrentProcessToken().GetTokenUser()
	if err != nil {
		return "", err
	}
	return user.User.Sid.String(), nil
}

// admitting returns attributes whose ACL gives these accounts all rights, and inherits nothing.
func admitting(inheritance string, accounts ...string) (*windows.SecurityAttributes, error) {
	text := "D:P"
	for _, account := range accounts {
		text += "(A;" + inheritance + ";FA;;;" + account + ")"
	}
	descriptor, err := windows.SecurityDescriptorFromString(text)
	attributes := &windows.SecurityAttributes{SecurityDescriptor: descriptor}
	attributes.Length = uint32(unsafe.Sizeof(*attributes))
	return attributes, err
}

// mkdir inherits nothing, because C:\ and %ProgramData% let every user add files to the folders below them.
func mkdir(path string, _ fs.FileMode) error {
	user, userErr := currentUser()
	attributes, attributesErr := admitting("OICI", user, system, administrators)
	name, nameErr := windows.UTF16PtrFromString(path)
	if err := cmp.Or(userErr, attributesErr, nameErr); err != nil {
		return err
	}
	if err := windows.CreateDirectory(name, attributes); err != nil {
		return &fs.PathError{Op: "mkdir", Path: path, Err: err}
	}
	return nil
}

func checkAccess(path string, kind kind) error {
	user, err := currentUser()
	if err != nil {
		return err
	}
	// Whoever owns a junction or a link chooses where it leads, so both ends count.
	for _, flag := range []uint32{windows.FILE_FLAG_OPEN_REPARSE_POINT, 0} {
		descriptor, err := securityOf(path, flag)
		if err != nil {
			return &fs.PathError{Op: "read the ACL of", Path: path, Err: err}
		}
		if err := judge(path, kind, descriptor, user); err != nil {
			return err
		}
	}
	return nil
}

func securityOf(path string, flag uint32) (*windows.SECURITY_DESCRIPTOR, error) {
	name, err := windows.UTF16PtrFromString(path)
	if err != nil {
		return nil, err
	}
	handle, err := windows.CreateFile(name, windows.READ_CONTROL, shareAll, nil, windows.OPEN_EXISTING, windows.FILE_FLAG_BACKUP_SEMANTICS|flag, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = windows.CloseHandle(handle) }()
	return windows.GetSecurityInfo(handle, windows.SE_FILE_OBJECT, windows.OWNER_SECURITY_INFORMATION|windows.DACL_SECURITY_INFORMATION)
}

// judge ignores entries that deny, so it errs on the side of refusing.
func judge(path string, kind kind, descriptor *windows.SECURITY_DESCRIPTOR, user string) error {
	trusted := []string{user, system, administrators, trustedInstaller, creatorOwner, ownerRights}
	owner, _, _ := descriptor.Owner()
	list, _, _ := descriptor.DACL()
	if owner == nil || list == nil {
		return fmt.Errorf(`%s is %w, since it has no owner or no ACL; use a new folder on an NTFS volume`, path, ErrExposed)
	}
	if !slices.Contains(trusted, owner.String()) {
		return fmt.Errorf(`%s is %w, since it belongs to %s; move it away, or if you trust what it holds, run: icacls "%s" /setowner *%s`,
			path, ErrExposed, accountName(owner), path, administrators)
	}
	forbidden, verb, rights := changing, "change", "(OI)(CI)F"
	if kind == keyFile {
		forbidden, verb, rights = changing|reading, "read or change", "F"
	}
	var names []string
	var removals string
	for i := range uint32(list.AceCount) {
		var entry *windows.ACCESS_ALLOWED_ACE
		if err := windows.GetAce(list, i, &entry); err != nil {
			return err
		}
		const allowedOnCondition = 9
		if entry.Header.AceType != windows.ACCESS_ALLOWED_ACE_TYPE && entry.Header.AceType != allowedOnCondition {
			continue
		}
		// An entry that is only passed on counts too: new files get it.
		account := (*windows.SID)(unsafe.Pointer(&entry.SidStart))
		if entry.Mask&forbidden != 0 && !slices.Contains(trusted, account.String()) && !slices.Contains(names, accountName(account)) {
			names, removals = append(names, accountName(account)), removals+" *"+account.String()
		}
	}
	if len(names) == 0 {
		return nil
	}
	return fmt.Errorf(`%[1]s is %[2]w, since %[3]s can %[4]s it; move it away, or if you trust what it holds, run: `+
		`icacls "%[1]s" /inheritance:r /grant:r "*%[6]s:%[5]s" "*%[7]s:%[5]s" "*%[8]s:%[5]s" /remove:g%[9]s`,
		path, ErrExposed, strings.Join(names, " and "), verb, rights, user, system, administrators, removals)
}

func accountName(account *windows.SID) string {
	name, domain, _, err := account.LookupAccount("")
	if err != nil {
		return account.String()
	}
	return strings.TrimPrefix(domain+`\`+name, `\`)
}

func tryLock(file *os.File, exclusive bool) error {
	flags := uint32(windows.LOCKFILE_FAIL_IMMEDIATELY)
	if exclusive {
		flags |= windows.LOCKFILE_EXCLUSIVE_LOCK
	}
	if err := windows.LockFileEx(windows.Handle(file.Fd()), flags, 0, 1, 0, new(windows.Overlapped)); !errors.Is(err, windows.ERROR_LOCK_VIOLATION) {
		return err
	}
	return ErrLocked
}

// unlock does not leave it to Close, after which Windows may take its time.
func unlock(file *os.File) error {
	_ = windows.UnlockFileEx(windows.Handle(file.Fd()), 0, 1, 0, new(windows.Overlapped))
	return nil
}
