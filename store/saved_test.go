package store_test

import (
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/store"
)

// asPeopleSave has what editors, shells and Windows do to a text file.
func asPeopleSave() map[string]func(string) string {
	utf16 := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM)
	return map[string]func(string) string{
		"CRLF":             func(s string) string { return strings.ReplaceAll(s, "\n", "\r\n") },
		"byte-order mark":  func(s string) string { return "\ufeff" + s },
		"UTF-16":           func(s string) string { return testpki.Must(utf16.NewEncoder().String(s)) },
		"no final newline": strings.TrimSpace,
		"indented":         func(s string) string { return "    " + strings.ReplaceAll(s, "\n", " \n    ") },
		"text around":      func(s string) string { return "Bag Attributes\n  friendlyName: ours\n" + s + "\n\n# renewed in May\n" },
	}
}

// putPair writes NAME.crt and NAME.key.
func (f *folder) putPair(name string) testpki.Pair {
	pair := newPair()
	testfiles.Write(f.path(name+".crt"), pair.Cert)
	testfiles.Write(f.path(name+".key"), pair.Key)
	return pair
}

func (f *folder) resave(name string, save func(string) string) {
	testfiles.Write(f.path(name), []byte(save(string(testfiles.Read(f.path(name))))))
}

func TestOwnFilesLoadAsPeopleSaveThem(t *testing.T) {
	for name, save := range asPeopleSave() {
		t.Run(name, func(t *testing.T) {
			f := newFolder(t, disk.HasSymlinks)
			pair := f.rotate()
			check(t, f.SavePending(newPending()))
			f.resave("server-current.pem", save)
			f.resave("server-pending.key", save)
			state := testpki.Must(f.Load())
			check(t, state.Damage)
			if !sameChain(state.Current.Pair, pair.TLS) || !state.Current.Received.Equal(entryOf(pair).Received) || state.Pending == nil {
				t.Error("the pair, its note or the pending key was lost")
			}
		})
	}
}

func TestPairToStartFromLoadsAsPeopleSaveItAndStaysAsItIs(t *testing.T) {
	for name, save := range asPeopleSave() {
		t.Run(name, func(t *testing.T) {
			f := newFolder(t, disk.HasSymlinks)
			pair := f.putPair("server")
			f.resave("server.crt", save)
			f.resave("server.key", save)
			before := testfiles.Read(f.path("server.key"))
			check(t, f.wantLoad(pair).Damage)
			f.wantLoad(f.rotate())
			if !slices.Equal(testfiles.Read(f.path("server.key")), before) {
				t.Error("the user's file was changed")
			}
		})
	}
}

func TestKeyAndChainMayStandInAnyOrder(t *testing.T) {
	f, ca := newFolder(t, false), testpki.NewCA("ca")
	pair := ca.Leaf()
	testfiles.Write(f.CurrentPath(), pair.Key, ca.Cert, pair.Cert)
	if got := testpki.Must(store.Read(f.Config)).Current.Pair; !got.Leaf.Equal(pair.TLS.Leaf) || len(got.Certificate) != 2 {
		t.Errorf("the leaf is %v, in a chain of %d", got.Leaf.Subject, len(got.Certificate))
	}
}

func TestUnusablePairToStartFromIsReportedAndLeftAlone(t *testing.T) {
	f := newFolder(t, disk.HasSymlinks)
	f.CertFile, f.KeyFile = f.path("named.crt"), f.path("named.key")
	f.reopen()
	testfiles.Write(f.CertFile, f.putPair("named").TLS.Leaf.Raw)
	damage := f.wantLoad(f.putPair("server")).Damage
	if damage == nil || !strings.Contains(damage.Error(), "DER") || len(f.names("named.???")) != 2 {
		t.Errorf("damage %v, among %v", damage, f.names("*"))
	}
}
