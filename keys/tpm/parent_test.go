//go:build linux

package tpm_test

import (
	"crypto"
	"encoding/pem"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/swtpm"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/keys"
	"github.com/certrotor/certrotor/keys/tpm"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

// documentedParent is the one that docs/tpm.md recommends.
var documentedParent = []string{"-G", "ecc256:null:aes128cfb", "-a", "fixedtpm|fixedparent|sensitivedataorigin|userwithauth|noda|restricted|decrypt"}

// persist puts a storage key at 0x81000001, in place of any that is there.
func persist(t *testing.T, chip *swtpm.TPM, ownerPassword string, args ...string) {
	parent := filepath.Join(t.TempDir(), "parent")
	_, _ = chip.Try("tpm2_evictcontrol", "-P", ownerPassword, "-c", "0x81000001")
	chip.Run("tpm2_createprimary", append([]string{"-P", ownerPassword, "-c", parent}, args...)...)
	chip.Run("tpm2_evictcontrol", "-P", ownerPassword, "-c", parent, "0x81000001")
	chip.Run("tpm2_flushcontext", "--transient-object")
}

// owned starts a TPM whose owner hierarchy has the password "secret", with this storage key.
func owned(t *testing.T, parent ...string) *swtpm.TPM {
	chip := swtpm.Start(t)
	chip.Run("tpm2_changeauth", "-c", "owner", "secret")
	persist(t, chip, "secret", parent...)
	return chip
}

// restarted returns the TPM under a new path, of which this process remembers nothing.
func restarted(chip *swtpm.TPM) tpm.Device {
	path := filepath.Join(testpki.Must(os.MkdirTemp(filepath.Dir(chip.Socket), "")), "socket")
	testpki.Must(0, os.Symlink(chip.Socket, path))
	return tpm.Device{Path: path}
}

func wantFailures(t *testing.T, chip *swtpm.TPM, want int) {
	t.Helper()
	got := regexp.MustCompile(`LOCKOUT_COUNTER: (\w+)`).FindStringSubmatch(chip.Run("tpm2_getcap", "properties-variable"))[1]
	if got != fmt.Sprintf("0x%X", want) {
		t.Errorf("the TPM counts %s failures, want %d", got, want)
	}
}

func TestTheDocumentedParentKeepsKeysThroughAPasswordAndPowerCuts(t *testing.T) {
	chip, device, key := start(t)
	persist(t, chip, "", documentedParent...)
	chip.Run("tpm2_changeauth", "-c", "owner", "secret")
	for range 5 {
		wantSigns(t, reread(device, key), testpki.Must(device.Generate()), device.HostKey())
		chip.Stop()
		chip.Resume()
	}
	wantFailures(t, chip, 0)
}

func TestAnOwnerPasswordLosesAKeyOnlyIfAnotherCanBeMade(t *testing.T) {
	chip, device, key := start(t)
	chip.Run("tpm2_changeauth", "-c", "owner", "secret")
	wantError(t, keys.Check(key), "put a storage key with noDA at 0x81000001", false)
	for _, parent := range [][]string{{"-G", "ecc256"}, {"-G", "rsa2048"}, {"-G", "ecc384", "-g", "sha384"}} {
		persist(t, chip, "secret", parent...)
		wantError(t, keys.Check(key), "has a password now", true)
		wantSigns(t, testpki.Must(device.Generate()))
	}
	persist(t, chip, "secret", append(documentedParent, "-p", "theirs")...)
	wantError(t, keys.Check(key), "0x81000001: it is locked with a password", false)
	wantFailures(t, chip, 0)
	chip.WantNoHandles()
}

func TestAManagerRecoversFromAnOwnerPassword(t *testing.T) {
	chip, device, pendingKey := start(t)
	persist(t, chip, "", "-G", "ecc256")
	cluster := fake.New(fake.Config{Decide: fake.ApproveAll})
	first := newManager(t, cluster, device, 0).Current()

	config := managerConfig(cluster, device)
	files := testpki.Must(store.Open(store.Config{Dir: t.TempDir(), Prefix: "a", Keys: device}))
	t.Cleanup(func() { _ = files.Close() })
	pending := testpki.Must(csr.New(pendingKey, config.Spec, *config.Template))
	testpki.Must(0, files.Save(store.Entry{Pair: first}))
	testpki.Must(0, files.SavePending(&store.Pending{Key: pendingKey, Name: pending.Name(), Since: time.Now()}))
	chip.Run("tpm2_changeauth", "-c", "owner", "secret")

	config.Store = files
	m := testpki.Must(manager.New(config))
	testrun.Start(t, m.Run)
	testrun.Await(t, "a new certificate", func() bool { return !m.Current().Leaf.Equal(first.Leaf) })
	wantSigns(t, m.Current().PrivateKey.(crypto.Signer))
	if requests, lost := len(cluster.Requests()), m.Status().Failures[manager.KeyError]; requests != 2 || lost != 1 {
		t.Errorf("%d CSRs, and %d lost pending keys", requests, lost)
	}
}

func TestAParentsPasswordCostsOneFailure(t *testing.T) {
	chip, device, key := start(t)
	persist(t, chip, "", "-G", "ecc256", "-p", "theirs")
	chip.Run("tpm2_changeauth", "-c", "owner", "secret")
	try := func(device tpm.Device, want string) {
		t.Helper()
		_, err := device.Generate()
		wantError(t, err, want, false)
		wantError(t, keys.Check(reread(device, key)), want, false)
	}
	for range 5 {
		try(device, "locked with a password")
		try(restarted(chip), "lacks noDA")
	}
	wantFailures(t, chip, 1)

	chip.Run("tpm2_dictionarylockout", "--clear-lockout")
	try(device, "locked with a password")
	wantFailures(t, chip, 0)

	persist(t, chip, "secret", documentedParent...)
	wantSigns(t, key, testpki.Must(device.Generate()))
}

func TestAParentThatGainsAPasswordCausesNoLockout(t *testing.T) {
	chip := owned(t, "-G", "ecc256")
	key := testpki.Must(restarted(chip).Generate())
	persist(t, chip, "secret", "-G", "ecc256", "-p", "theirs")
	for range 5 {
		wantError(t, keys.Check(reread(restarted(chip), key)), "noDA", false)
	}
	wantFailures(t, chip, 2)
}

func TestPowerCutsUnderAParentWithoutNoDACauseNoLockout(t *testing.T) {
	chip := owned(t, "-G", "ecc256")
	key := testpki.Must(restarted(chip).Generate())
	powerCut := func() tpm.Device {
		chip.Stop()
		chip.Resume()
		return restarted(chip)
	}
	device := powerCut()
	wantFailures(t, chip, 1)
	wantSigns(t, reread(device, key))
	wantSigns(t, testpki.Must(device.Generate()))
	for range 3 {
		wantError(t, keys.Check(reread(powerCut(), key)), "counts 2 of the 3 failures", false)
	}
	chip.Run("tpm2_dictionarylockout", "--clear-lockout")
	wantSigns(t, key)
}

// The folder has the state of a swtpm, and a key under each of its two parents.
func TestKeysOfRelease70e382dStillSign(t *testing.T) {
	chip := swtpm.Start(t)
	chip.Stop()
	testfiles.Write(filepath.Join(filepath.Dir(chip.Socket), "tpm2-00.permall"), testfiles.Read("testdata/70e382d/tpm2-00.permall"))
	chip.Resume()
	for _, name := range []string{"owner.pem", "persistent.pem"} {
		block, _ := pem.Decode(testfiles.Read("testdata/70e382d/" + name))
		wantSigns(t, testpki.Must(restarted(chip).Decode(block)))
	}
}
