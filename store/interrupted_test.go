package store_test

import (
	"errors"
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/store"
)

// A fault fails one file operation. A kill fails all later ones too, so that nothing is cleaned up.
type fault struct {
	step int
	kill bool
	hit  bool
}

func (x *fault) arm(f *folder) {
	n := 0
	f.Intercept(func(string) error {
		if n++; n == x.step || n > x.step && x.kill {
			x.hit = true
			return syscall.ENOSPC
		}
		return nil
	})
}

// atEachStep runs test with a fault at the first file operation, then at the second, until none is left.
func atEachStep(t *testing.T, test func(*testing.T, *folder, *fault)) {
	inEachLayout(t, func(t *testing.T, layout *folder) {
		for _, kill := range []bool{false, true} {
			x := &fault{kill: kill, hit: true}
			for x.hit {
				x.step, x.hit = x.step+1, false
				t.Run(fmt.Sprintf("step=%d,kill=%t", x.step, kill), func(t *testing.T) { test(t, newFolder(t, layout.links), x) })
			}
			if x.step <= 5 {
				t.Errorf("only %d operations were seen", x.step-1)
			}
		}
	})
}

func (f *folder) wantNoTemporaryFile() {
	f.t.Helper()
	if left := f.names("*tmp*"); len(left) > 0 {
		f.t.Errorf("left behind: %v", left)
	}
}

func TestFailedSaveLeavesAWholePair(t *testing.T) {
	atEachStep(t, func(t *testing.T, f *folder, x *fault) {
		f.Keep = 2
		f.reopen()
		f.rotate()
		old, next := f.rotate(), newPair()
		x.arm(f)
		err := f.Save(entryOf(next))
		if err == nil {
			f.wantCurrentFile(next)
		} else if f.wantCurrentFile(old, next); !errors.Is(err, syscall.ENOSPC) || strings.Contains(err.Error(), "certrotor-tmp") {
			t.Errorf("the error is %v", err)
		}
		if x.kill {
			f.reopen()
		}
		f.wantNoTemporaryFile()
		check(t, testpki.Must(f.Load()).Damage)
		f.wantCurrentFile(old, next)

		// The retry adds no second copy, so the old pair is still there to fall back on.
		f.Intercept(nil)
		check(t, f.Save(entryOf(next)))
		f.wantLoad(next)
		if kept := f.generations(); len(kept) != 2 || !strings.Contains(string(testfiles.Read(f.path(kept[0]))), string(old.Cert)) {
			t.Errorf("kept %v", kept)
		}
	})
}

func TestFailedFirstSaveLeavesThePairOrNothing(t *testing.T) {
	atEachStep(t, func(t *testing.T, f *folder, x *fault) {
		x.arm(f)
		err := f.Save(entryOf(newPair()))
		f.reopen()
		if state := testpki.Must(f.Load()); state.Damage != nil || err == nil && state.Current == nil {
			t.Errorf("Save returned %v, and Load finds damage %v", err, state.Damage)
		}
	})
}

func TestFailedSavePendingLeavesAWholeKey(t *testing.T) {
	atEachStep(t, func(t *testing.T, f *folder, x *fault) {
		check(t, f.SavePending(newPending()))
		x.arm(f)
		err := f.SavePending(&store.Pending{Key: testpki.NewKey(), Name: "next"})
		f.reopen()
		f.wantNoTemporaryFile()
		if state := testpki.Must(f.Load()); state.Pending == nil || err == nil && state.Pending.Name != "next" || (err != nil) != x.hit {
			t.Errorf("SavePending returned %v, and Load finds damage %v", err, state.Damage)
		}
	})
}

func TestFailedRepairLosesNothing(t *testing.T) {
	atEachStep(t, func(t *testing.T, f *folder, x *fault) {
		good := f.rotate()
		testfiles.Write(f.path("server-2999-01-01-00-00-00.pem"), []byte("damaged generation"))
		testfiles.Replace(f.CurrentPath(), []byte("damaged current file"))
		x.arm(f)
		if state := testpki.Must(f.Load()); state.Current == nil || state.Damage == nil {
			t.Fatal("the good pair or the damage is not reported")
		}
		f.reopen()
		f.wantLoad(good)
	})
}

func TestEachFileIsFlushedBeforeItsRenameAndTheFolderAfter(t *testing.T) {
	inEachLayout(t, func(t *testing.T, f *folder) {
		var steps []string
		f.Intercept(func(operation string) error { steps = append(steps, operation); return nil })
		f.rotate()
		const file = "create, chmod, write, sync, rename"
		want := map[bool]string{false: file + ", " + file + ", sync folder", true: file + ", symlink, rename, sync folder"}[f.links]
		if got := strings.Join(steps, ", "); got != want {
			t.Errorf("got %s", got)
		}
	})
}
