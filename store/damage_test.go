package store_test

import (
	"bytes"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/store"
)

func damages() map[string]func(testpki.Pair) []byte {
	return map[string]func(testpki.Pair) []byte{
		"empty":      func(testpki.Pair) []byte { return []byte{} },
		"cut short":  func(p testpki.Pair) []byte { return slices.Concat(p.Cert, p.Key[:len(p.Key)/2]) },
		"no key":     func(p testpki.Pair) []byte { return p.Cert },
		"mismatched": func(p testpki.Pair) []byte { return slices.Concat(newPair().Cert, p.Key) },
		"zeroed":     func(testpki.Pair) []byte { return make([]byte, 4096) },
	}
}

// damageNewest overwrites the newest generation and the current file.
func (f *folder) damageNewest(data []byte) {
	testfiles.Write(f.path(slices.Max(f.generations())), data)
	testfiles.Write(f.CurrentPath(), data)
}

func TestDamagedFileIsSetAsideForTheNewestGoodPair(t *testing.T) {
	for name, damage := range damages() {
		t.Run(name, func(t *testing.T) {
			inEachLayout(t, func(t *testing.T, f *folder) {
				f.rotate()
				good, lost := f.rotate(), f.rotate()
				data := damage(lost)
				f.damageNewest(data)
				report := f.wantLoad(good).Damage
				if report == nil || !strings.Contains(report.Error(), "server-") || strings.Contains(report.Error(), string(lost.Key[30:50])) {
					t.Errorf("the report is %v", report)
				}
				aside := f.names("*.damaged")
				if len(aside) == 0 || slices.ContainsFunc(aside, func(name string) bool { return !bytes.Equal(testfiles.Read(f.path(name)), data) }) {
					t.Errorf("not set aside: %v", f.names("*"))
				}
				check(t, f.wantLoad(good).Damage)
				for range 4 {
					f.rotate()
				}
				if !slices.Equal(f.names("*.damaged"), aside) {
					t.Error("what was set aside was pruned")
				}
			})
		})
	}
}

func TestDamageWithoutAGoodPairLeavesAnEmptyStore(t *testing.T) {
	inEachLayout(t, func(t *testing.T, f *folder) {
		f.rotate()
		f.damageNewest(nil)
		if f.wantLoad(testpki.Pair{}).Damage == nil {
			t.Error("no damage is reported")
		}
		check(t, f.wantLoad(testpki.Pair{}).Damage)
		f.wantLoad(f.rotate())
	})
}

func TestDamageDoesNotOverwriteEarlierDamage(t *testing.T) {
	f := newFolder(t, disk.HasSymlinks)
	good := f.rotate()
	for _, text := range []string{"first", "second"} {
		testfiles.Replace(f.CurrentPath(), []byte(text))
		f.wantLoad(good)
	}
	if got := string(testfiles.Read(f.CurrentPath()+".damaged")) + " " + string(testfiles.Read(f.CurrentPath()+".damaged-2")); got != "first second" {
		t.Errorf("set aside: %q", got)
	}
}

func TestFileCutAtAnyByteIsWholeOrDamaged(t *testing.T) {
	f := newFolder(t, false)
	f.rotate()
	whole := testfiles.Read(f.CurrentPath())
	check(t, os.Remove(f.path(f.generations()[0])))
	for size := range len(whole) {
		testfiles.Write(f.CurrentPath(), whole[:size])
		state := testpki.Must(store.Read(f.Config))
		if onlyNewlineLost := size == len(whole)-1; (state.Current != nil) != onlyNewlineLost || (state.Damage == nil) != onlyNewlineLost {
			t.Fatalf("at %d of %d bytes the damage is %v", size, len(whole), state.Damage)
		}
	}
}

func TestDamagedPendingKeyIsSetAside(t *testing.T) {
	for _, data := range [][]byte{nil, newPair().Key, newPair().Key[:60]} {
		f := newFolder(t, disk.HasSymlinks)
		good := f.rotate()
		testfiles.Write(f.path("server-pending.key"), data)
		if state := f.wantLoad(good); state.Pending != nil || state.Damage == nil || len(f.names("server-pending.key.damaged")) != 1 {
			t.Errorf("damage %v, among %v", state.Damage, f.names("*"))
		}
	}
}

func TestDeletedCurrentFileAsksForANewCertificate(t *testing.T) {
	inEachLayout(t, func(t *testing.T, f *folder) {
		f.rotate()
		check(t, os.Remove(f.CurrentPath()))
		check(t, f.wantLoad(testpki.Pair{}).Damage)
	})
}
