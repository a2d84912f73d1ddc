package hostkey_test

import (
	"errors"
	"os"
	"testing"

	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func TestAHostKeyThatOthersCanReadOrPlantIsRefused(t *testing.T) {
	dir := t.TempDir()
	testfiles.GrantEveryone(dir, "FA")
	if _, err := hostkey.LoadOrCreate(dir + `\host.key`); !errors.Is(err, disk.ErrExposed) || len(testpki.Must(os.ReadDir(dir))) > 0 {
		t.Errorf("an open folder gave %v", err)
	}
	path := dir + `\new\host.key`
	testpki.Must(hostkey.LoadOrCreate(path))
	testfiles.GrantEveryone(path, "FR")
	if _, err := hostkey.Load(path); !errors.Is(err, disk.ErrExposed) {
		t.Errorf("a readable key gave %v", err)
	}
}
