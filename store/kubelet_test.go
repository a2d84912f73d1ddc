//go:build unix

package store_test

import (
	"os"
	"testing"

	"k8s.io/client-go/util/certificate"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// kubelet returns the store that the kubelet would have on this folder.
func (f *folder) kubelet() certificate.FileStore {
	return testpki.Must(certificate.NewFileStore(f.Prefix, f.Dir, f.Dir, f.CertFile, f.KeyFile))
}

func (f *folder) kubeletRotates() testpki.Pair {
	pair := newPair()
	testpki.Must(f.kubelet().Update(pair.Cert, pair.Key))
	return pair
}

func (f *folder) wantKubeletToLoad(pair testpki.Pair) {
	f.t.Helper()
	if got, err := f.kubelet().Current(); err != nil || !sameChain(got, pair.TLS) {
		f.t.Fatalf("the kubelet does not load the pair expected: %v", err)
	}
}

func TestKubeletAndStoreCarryOnFromEachOther(t *testing.T) {
	f := newFolder(t, true)
	for range 3 {
		state := f.wantLoad(f.kubeletRotates())
		if state.Damage != nil || !state.Current.Received.IsZero() {
			t.Errorf("damage %v, received at %v", state.Damage, state.Current.Received)
		}
		check(t, f.SavePending(newPending()))
		f.wantKubeletToLoad(f.rotate())
		if f.kubelet().CurrentPath() != f.CurrentPath() {
			t.Errorf("the kubelet reads %s", f.kubelet().CurrentPath())
		}
	}
}

func TestKubeletLoadsEachKindOfKeyAndTheChain(t *testing.T) {
	f, ca := newFolder(t, true), testpki.NewCA("ca")
	for _, keyType := range []csr.KeyType{csr.P256, csr.P384, csr.RSA2048, csr.Ed25519} {
		pair := pairFor(ca, testpki.Must(keyType.Generate()))
		check(t, f.Save(entryOf(pair)))
		f.wantKubeletToLoad(pair)
		f.wantLoad(pair)
	}
}

func TestKubeletsAbsoluteLinkIsReadUnderAnotherPath(t *testing.T) {
	f := newFolder(t, true)
	pair := f.kubeletRotates()
	check(t, os.Rename(f.Dir, f.Dir+"-mounted"))
	f.Dir += "-mounted"
	f.reopen()
	check(t, f.wantLoad(pair).Damage)
}

func TestKubeletsInterruptedUpdateIsFinished(t *testing.T) {
	f := newFolder(t, true)
	pair := f.kubeletRotates()
	check(t, os.Rename(f.CurrentPath(), f.path("server-updated.pem")))
	check(t, f.wantLoad(pair).Damage)
	f.wantKubeletToLoad(f.rotate())
	if left := f.names("*updated*"); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

func TestLoadOrderIsTheKubelets(t *testing.T) {
	f := newFolder(t, true)
	want := func(pair testpki.Pair) {
		t.Helper()
		f.wantKubeletToLoad(pair)
		f.wantLoad(pair)
		check(t, os.Remove(f.CurrentPath()))
		f.reopen()
	}
	f.CertFile, f.KeyFile = f.path("named.crt"), f.path("named.key")
	f.reopen()
	want(f.putPair("server"))
	want(f.putPair("named"))
	want(f.rotate())
}
