package disk

import (
	"cmp"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/windows"
)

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
	handle, err := windows.CreateFile(name, windows.READ_CONTROL, windows.FILE_SHARE_READ|windows.FILE_SHARE_WRITE|windows.FILE_SHARE_DELETE,
		nil, windows.OPEN_EXISTING, windows.FILE_FLAG_BACKUP_SEMANTICS|flag, 0)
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
