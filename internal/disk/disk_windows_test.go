package disk_test

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/windows"

	"github.com/certrotor/certrotor/internal/disk"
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
