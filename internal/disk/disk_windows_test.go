package disk_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/windows"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func TestWriteFileWaitsForAReaderButNotForEver(t *testing.T) {
	path := filepath.Join(t.TempDir(), "ca.crt")
	testfiles.Write(path, []byte("old"))
	reader := testpki.Must(os.Open(path))
	if err := (disk.Writer{}).WriteFile(path, []byte("new"), 0o644); err == nil || string(testfiles.Read(path)) != "old" {
		t.Fatalf("with a reader that stays: %v", err)
	}
	time.AfterFunc(200*time.Millisecond, func() { _ = reader.Close() })
	if err := (disk.Writer{}).WriteFile(path, []byte("new"), 0o644); err != nil || string(testfiles.Read(path)) != "new" {
		t.Fatalf("with a reader that leaves: %v", err)
	}
	if files := testpki.Must(os.ReadDir(filepath.Dir(path))); len(files) != 1 {
		t.Errorf("the folder holds %v", files)
	}
}

func TestAFileCanBeReadWhileItIsRenamed(t *testing.T) {
	path := filepath.Join(t.TempDir(), "ca.crt")
	testfiles.Write(path, []byte("text"))
	// A rename or a removal holds a handle like this one.
	handle := testpki.Must(windows.CreateFile(windows.StringToUTF16Ptr(path), windows.DELETE,
		windows.FILE_SHARE_READ|windows.FILE_SHARE_DELETE, nil, windows.OPEN_EXISTING, 0, 0))
	defer func() { _ = windows.CloseHandle(handle) }()
	if data, err := pemfile.ReadFile(path); err != nil || string(data) != "text" {
		t.Errorf("got %q, %v", data, err)
	}
}

func TestAReadOnlyModeDoesNotBlockTheNextWrite(t *testing.T) {
	path := filepath.Join(t.TempDir(), "tls.key")
	for range 2 {
		if err := (disk.Writer{}).WriteFile(path, nil, 0o400); err != nil {
			t.Fatal(err)
		}
	}
}

func TestAPrivateFileAdmitsItsOwnerAlone(t *testing.T) {
	private, public := filepath.Join(t.TempDir(), "tls.key"), filepath.Join(t.TempDir(), "ca.crt")
	testpki.Must(0, disk.Writer{}.WriteFile(private, nil, 0o600))
	testpki.Must(0, disk.Writer{}.WriteFile(public, nil, 0o644))
	owner := []string{testpki.Must(windows.GetCurrentProcessToken().GetTokenUser()).User.Sid.String()}
	got := admitted(private)
	// Wine keeps an ACL as a Unix mode, and adds the system account when it reads one back.
	if windows.NewLazySystemDLL("ntdll.dll").NewProc("wine_get_version").Find() == nil {
		got = slices.DeleteFunc(got, func(sid string) bool { return sid == "S-1-5-18" })
	}
	if !slices.Equal(got, owner) || len(admitted(public)) <= len(admitted(private)) {
		t.Errorf("the key admits %v and the bundle %v; the owner is %v", got, admitted(public), owner)
	}
}

func admitted(path string) (sids []string) {
	list, _, err := testpki.Must(windows.GetNamedSecurityInfo(path, windows.SE_FILE_OBJECT, windows.DACL_SECURITY_INFORMATION)).DACL()
	for i := range uint32(testpki.Must(list, err).AceCount) {
		var entry *windows.ACCESS_ALLOWED_ACE
		testpki.Must(0, windows.GetAce(list, i, &entry))
		sids = append(sids, (*windows.SID)(unsafe.Pointer(&entry.SidStart)).String())
	}
	return sids
}

func TestOwnersAndACLsThatAdmitOthersAreRefused(t *testing.T) {
	const us, other = "S-1-5-21-1-2-3-1001", "S-1-5-21-1-2-3-1002"
	const closed = "D:(A;OICI;FA;;;SY)(A;OICI;FA;;;BA)(A;OICIIO;GA;;;CO)(A;OICI;FA;;;" + us + ")"
	for _, c := range []struct{ descriptor, asFolder, asKey string }{
		{"O:BA" + closed, "", ""},
		{"O:SY" + closed + "(D;;FA;;;WD)", "", ""},
		{"O:" + us + closed + "(A;OICI;0x1200a9;;;BU)", "", "/remove:g *S-1-5-32-545"},
		{"O:" + other + closed, "/setowner", "belongs to " + other},
		// What a folder inherits from %ProgramData%, and from C:\.
		{"O:BA" + closed + "(A;CIID;0x116;;;BU)", `icacls "C:\x" /inheritance:r`, "/remove:g *S-1-5-32-545"},
		{"O:BA" + closed + "(A;OICIIOID;0xe0010000;;;AU)", "/remove:g *S-1-5-11", "can read or change"},
		{"O:BA" + closed + "(A;;WD;;;" + other + ")", other + " can change", other},
		{"O:BA" + closed + "(A;;WO;;;" + other + ")", other, other},
		{"O:BA" + closed + "(A;;0x40;;;" + other + ")", other, other},
		{"O:BA", "no ACL", "no ACL"},
	} {
		for isKey, want := range map[bool]string{false: c.asFolder, true: c.asKey} {
			err := disk.Judge(`C:\x`, isKey, testpki.Must(windows.SecurityDescriptorFromString(c.descriptor)), us)
			if errors.Is(err, disk.ErrExposed) != (want != "") || !strings.Contains(fmt.Sprint(err), want) {
				t.Errorf("%s, as a key = %t: got %v, want %q", c.descriptor, isKey, err, want)
			}
		}
	}
}

func TestANewFolderAdmitsNoOtherUser(t *testing.T) {
	open := t.TempDir()
	testfiles.GrantEveryone(open, "FA")
	testpki.Must(0, disk.MkdirAll(open+`\a\b`))
	testpki.Must(0, disk.MkdirAllMasked(open+`\c`, 0o755))
	for _, path := range []string{open + `\a`, open + `\a\b`, open + `\c`} {
		if err := disk.CheckFolder(path); err != nil || slices.Contains(admitted(path), "S-1-1-0") {
			t.Errorf("%s admits %v: %v", path, admitted(path), err)
		}
	}
	if err := disk.CheckFolder(open); !errors.Is(err, disk.ErrExposed) {
		t.Errorf("the open folder gave %v", err)
	}
}
