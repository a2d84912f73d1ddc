//go:build windows

package store_test

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/store"
)

func wantExposed(t *testing.T, err error, path string) {
	t.Helper()
	if text := fmt.Sprint(err); !strings.HasPrefix(text, path+" is open to other users") || !strings.Contains(text, "icacls") {
		t.Errorf("got %v, want a refusal of %s", err, path)
	}
}

func TestAFolderThatOthersCanChangeIsRefused(t *testing.T) {
	f := newFolder(t, false)
	testfiles.GrantEveryone(f.Dir, "FR")
	check(t, f.SavePending(newPending()))
	testfiles.GrantEveryone(f.Dir, "FA")
	wantExposed(t, f.SavePending(newPending()), f.Dir)
	_, err := store.Open(store.Config{Dir: f.Dir, Prefix: "other"})
	wantExposed(t, err, f.Dir)
}

func TestAKeyThatOthersCanReadIsRefused(t *testing.T) {
	for _, name := range []string{"a-current.pem", "a-updated.pem", "a-pending.key", "a.key", "a-2030-01-01-00-00-00.pem"} {
		config := store.Config{Dir: t.TempDir(), Prefix: "a"}
		path := filepath.Join(config.Dir, name)
		testfiles.Write(path, newPair().Key)
		testfiles.GrantEveryone(path, "FR")
		_, err := store.Open(config)
		wantExposed(t, err, path)
	}
}
