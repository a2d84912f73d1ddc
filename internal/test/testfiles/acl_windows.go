package testfiles

import (
	"golang.org/x/sys/windows"

	"github.com/certrotor/certrotor/internal/test/testpki"
)

// GrantEveryone gives this user all rights to path, and everyone these, such as FR or FA.
func GrantEveryone(path, rights string) {
	user := testpki.Must(windows.GetCurrentProcessToken().GetTokenUser()).User.Sid.String()
	list, _, err := testpki.Must(windows.SecurityDescriptorFromString("D:P(A;;FA;;;" + user + ")(A;;" + rights + ";;;WD)")).DACL()
	testpki.Must(0, windows.SetNamedSecurityInfo(path, windows.SE_FILE_OBJECT,
		windows.DACL_SECURITY_INFORMATION|windows.PROTECTED_DACL_SECURITY_INFORMATION, nil, nil, testpki.Must(list, err), nil))
}
