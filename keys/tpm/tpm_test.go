//go:build linux

package tpm_test

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/binary"
	"encoding/pem"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-tpm/tpm2"
	"github.com/google/go-tpm/tpm2/transport"
	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/swtpm"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/keys"
	"github.com/certrotor/certrotor/keys/tpm"
	"github.com/certrotor/certrotor/manager"
)

func start(t testing.TB) (*swtpm.TPM, tpm.Device, crypto.Signer) {
	chip := swtpm.Start(t)
	device := tpm.Device{Path: chip.Socket}
	return chip, device, testpki.Must(device.Generate())
}

// signs returns nil if key makes a signature that verifies.
func signs(key crypto.Signer, hash crypto.Hash) error {
	digest := make([]byte, hash.Size())
	_, _ = rand.Read(digest)
	signature, err := key.Sign(rand.Reader, digest, hash)
	if err == nil && !ecdsa.VerifyASN1(key.Public().(*ecdsa.PublicKey), digest, signature) {
		return errors.New("the signature does not verify")
	}
	return err
}

func wantSigns(t *testing.T, all ...crypto.Signer) {
	t.Helper()
	for _, key := range all {
		if err := signs(key, crypto.SHA256); err != nil {
			t.Error(err)
		}
	}
}

func wantError(t *testing.T, err error, text string, lost bool) {
	t.Helper()
	if !strings.Contains(fmt.Sprint(err), text) || errors.Is(err, keys.ErrLost) != lost {
		t.Errorf("got %v, want %q with lost = %v", err, text, lost)
	}
}

// reread returns the key as a new process has it.
func reread(device tpm.Device, key crypto.Signer) crypto.Signer {
	return testpki.Must(device.Decode(testpki.Must(device.Encode(key))))
}

func TestKeysSignEveryHashSideBySide(t *testing.T) {
	chip, device, key := start(t)
	var signing sync.WaitGroup
	for _, signer := range []crypto.Signer{key, reread(device, key), device.HostKey()} {
		for _, hash := range []crypto.Hash{crypto.SHA1, crypto.SHA256, crypto.SHA384, crypto.SHA512} {
			signing.Go(func() {
				if err := signs(signer, hash); err != nil {
					t.Errorf("%v: %v", hash, err)
				}
			})
		}
	}
	signing.Wait()
	chip.WantNoHandles()
}

func TestOpenSSLSignsWithAStoredKey(t *testing.T) {
	chip, device, key := start(t)
	t.Chdir(t.TempDir())
	digest := sha256.Sum256([]byte("text"))
	testfiles.Write("key.pem", pem.EncodeToMemory(testpki.Must(device.Encode(key))))
	testfiles.Write("digest", digest[:])
	chip.Run("openssl", "pkeyutl", "-provider", "tpm2", "-provider", "base", "-sign", "-inkey", "key.pem", "-pkeyopt", "digest:sha256", "-in", "digest", "-out", "signature")
	if !ecdsa.VerifyASN1(key.Public().(*ecdsa.PublicKey), digest[:], testfiles.Read("signature")) {
		t.Error("the signature does not verify")
	}
}

// The host key of every pinned host depends on this recipe, which the package's doc gives.
func TestTheHostKeyIsTheDocumentedPrimaryKey(t *testing.T) {
	chip, device, _ := start(t)
	t.Chdir(t.TempDir())
	const label = "certrotor host key 1"
	testfiles.Write("unique", append([]byte{byte(len(label)), 0}, label...))
	chip.Run("tpm2_createprimary", "-C", "e", "-G", "ecc256:null:null", "-a", "fixedtpm|fixedparent|sensitivedataorigin|userwithauth|noda|sign",
		"-u", "unique", "-f", "der", "-o", "public")
	if want := testpki.Must(x509.ParsePKIXPublicKey(testfiles.Read("public"))); !want.(*ecdsa.PublicKey).Equal(device.HostKey().Public()) {
		t.Error("the host key is another one")
	}
}

func TestDecodeNeedsNoDeviceAndRefusesDamage(t *testing.T) {
	_, device, key := start(t)
	absent := tpm.Device{Path: filepath.Join(t.TempDir(), "absent")}
	if !key.Public().(*ecdsa.PublicKey).Equal(reread(absent, key).Public()) {
		t.Error("the public half has changed")
	}
	block := testpki.Must(device.Encode(key))
	for i := range block.Bytes {
		if _, err := absent.Decode(&pem.Block{Type: block.Type, Bytes: block.Bytes[:i]}); err == nil || errors.Is(err, errors.ErrUnsupported) {
			t.Fatalf("%d bytes gave %v", i, err)
		}
		flipped := slices.Clone(block.Bytes)
		flipped[i] ^= 0xff
		if decoded, err := absent.Decode(&pem.Block{Type: block.Type, Bytes: flipped}); err == nil && !key.Public().(*ecdsa.PublicKey).Equal(decoded.Public()) {
			t.Fatalf("byte %d gave another key", i)
		}
	}
	_, decodeErr := device.Decode(&pem.Block{Type: "PRIVATE KEY"})
	if _, err := device.Encode(testpki.NewKey()); !errors.Is(err, errors.ErrUnsupported) || !errors.Is(decodeErr, errors.ErrUnsupported) {
		t.Errorf("an ordinary key gave %v and %v", err, decodeErr)
	}
}

func TestAMissingTPMLosesNothing(t *testing.T) {
	chip, device, key := start(t)
	wantSigns(t, key)
	chip.Stop()
	host := device.HostKey()
	wantError(t, signs(key, crypto.SHA256), "is missing", false)
	wantError(t, keys.Check(host), "is missing", false)
	if host.Public() != nil {
		t.Error("there is a public half")
	}
	chip.Resume()
	wantSigns(t, key, host)

	file := filepath.Join(t.TempDir(), "file")
	testfiles.Write(file, []byte("kept"))
	wantError(t, keys.Check(tpm.Device{Path: file}.HostKey()), "neither a device nor a socket", false)
	if string(testfiles.Read(file)) != "kept" {
		t.Error("the file was written to")
	}
}

func TestABusyTPMLosesNothing(t *testing.T) {
	t.Parallel()
	chip, _, key := start(t)
	other := testpki.Must(net.Dial("unix", chip.Socket))
	wantError(t, signs(key, crypto.SHA256), "is busy", false)
	_ = other.Close()
	wantSigns(t, key)
	chip.WantNoHandles()
}

// stalling returns a way to chip that answers each command with code, so many times, before it passes the command on.
func stalling(t *testing.T, chip *swtpm.TPM, code tpm2.TPMRC, times int) tpm.Device {
	listener := testpki.Must(net.Listen("unix", chip.Socket+".stalling"))
	t.Cleanup(func() { _ = listener.Close() })
	serve := func(near net.Conn) {
		far := transport.FromReadWriteCloser(testpki.Must(net.Dial("unix", chip.Socket)))
		defer func() { _, _ = near.Close(), far.Close() }()
		command := make([]byte, 4096)
		for try := 1; ; try++ {
			size, err := near.Read(command)
			if err != nil {
				return
			}
			response := binary.BigEndian.AppendUint32([]byte{0x80, 1, 0, 0, 0, 10}, uint32(code))
			if try%(times+1) == 0 {
				response, _ = far.Send(command[:size])
			}
			_, _ = near.Write(response)
		}
	}
	go func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			serve(near)
		}
	}()
	return tpm.Device{Path: listener.Addr().String()}
}

func TestACommandIsSentAgainWhileTheTPMAsks(t *testing.T) {
	t.Parallel()
	for name, code := range map[string]tpm2.TPMRC{"yielded": tpm2.TPMRCYielded, "testing": tpm2.TPMRCTesting, "retry": tpm2.TPMRCRetry} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			chip := swtpm.Start(t)
			device := stalling(t, chip, code, 3)
			wantSigns(t, testpki.Must(device.Generate()), device.HostKey())
			chip.WantNoHandles()
			wantError(t, keys.Check(stalling(t, swtpm.Start(t), code, 1<<30).HostKey()), "is busy", false)
		})
	}
}

func TestFullSlotsAreFreedOnlyOfOurOwnLeftovers(t *testing.T) {
	chip, _, key := start(t)
	fill := func(args ...string) {
		for range 3 {
			chip.Run("tpm2_createprimary", args...)
		}
	}
	fill("-G", "ecc384")
	wantError(t, signs(key, crypto.SHA256), "is busy", false)
	if handles := chip.Run("tpm2_getcap", "handles-transient"); strings.Count(handles, "0x") != 3 {
		t.Errorf("another program is left with %s", handles)
	}
	chip.Run("tpm2_flushcontext", "--transient-object")
	fill(documentedParent...)
	wantSigns(t, key)
	chip.WantNoHandles()
}

func TestALockedTPMLosesNothing(t *testing.T) {
	chip, device, key := start(t)
	chip.Run("tpm2_changeauth", "-c", "owner", "secret")
	chip.Run("tpm2_changeauth", "-c", "endorsement", "secret")
	_, err := device.Generate()
	wantError(t, err, "the owner hierarchy: it is locked with a password", false)
	wantError(t, signs(key, crypto.SHA256), "locked with a password", false)
	wantError(t, keys.Check(device.HostKey()), "the endorsement hierarchy: it is locked", false)

	persist(t, chip, "secret", "-G", "ecc256")
	underPersistent := testpki.Must(device.Generate())
	wantSigns(t, reread(device, underPersistent))

	chip.Run("tpm2_changeauth", "-c", "owner", "-p", "secret")
	wantSigns(t, key)
	chip.Run("tpm2_clear")
	wantError(t, signs(underPersistent, crypto.SHA256), "was cleared", true)
}

func TestKeysSignDuringALockout(t *testing.T) {
	chip, device, key := start(t)
	chip.Run("tpm2_dictionarylockout", "--setup-parameters", "--max-tries", "1", "--recovery-time", "1000", "--lockout-recovery-time", "1000")
	chip.Run("tpm2_nvdefine", "1", "--size", "1", "--index-auth", "secret")
	_, _ = chip.Try("tpm2_nvread", "1", "--auth", "mistyped")
	if state := chip.Run("tpm2_getcap", "properties-variable"); !regexp.MustCompile(`inLockout: +1`).MatchString(state) {
		t.Fatalf("no lockout:\n%s", state)
	}
	wantSigns(t, key, device.HostKey(), testpki.Must(device.Generate()))
}

func TestAClearLosesStoredKeysButNotTheHostKey(t *testing.T) {
	chip, device, key := start(t)
	wantSigns(t, key)
	before := device.HostKey().Public().(*ecdsa.PublicKey)
	chip.Run("tpm2_clear")
	wantError(t, keys.Check(key), "was cleared", true)
	if !before.Equal(device.HostKey().Public()) {
		t.Error("the host key has changed")
	}
	wantSigns(t, testpki.Must(device.Generate()))
	chip.WantNoHandles()

	_, other, _ := start(t)
	wantError(t, signs(reread(other, key), crypto.SHA256), "from another one", true)
	if before.Equal(other.HostKey().Public()) {
		t.Error("two TPMs have one host key")
	}
}

func managerConfig(cluster *fake.Cluster, device tpm.Device) manager.Config {
	return manager.Config{
		Spec: csr.Spec{SignerName: certv1.KubeAPIServerClientSignerName}, Template: &csr.Template{Subject: pkix.Name{CommonName: "host"}},
		Client: cluster.CSRs(), Keys: device, Logger: slog.New(slog.DiscardHandler),
	}
}

// newManager returns one that runs, and has a certificate.
func newManager(t *testing.T, cluster *fake.Cluster, device tpm.Device, poll time.Duration) *manager.Manager {
	config := managerConfig(cluster, device)
	config.PollInterval = poll
	m := testpki.Must(manager.New(config))
	testrun.Start(t, m.Run)
	testpki.Must(m.Wait(t.Context()))
	return m
}

func TestAThousandRotationsLeakNothing(t *testing.T) {
	chip, device, _ := start(t)
	m := newManager(t, fake.New(fake.Config{Decide: fake.ApproveAll}), device, 0)
	openFiles := func() int { return len(testpki.Must(os.ReadDir("/proc/self/fd"))) }
	before := openFiles()
	for i := range 1000 {
		changed := m.Changed()
		m.Renew()
		select {
		case <-changed:
		case <-time.After(time.Minute):
			t.Fatalf("rotation %d: %s", i, m.Status())
		}
		wantSigns(t, m.Current().PrivateKey.(crypto.Signer))
		// A leak must show before the slots are full, and leftovers are freed.
		if i < 3 || i == 999 {
			chip.WantNoHandles()
		}
	}
	if after := openFiles(); after > before+5 || len(m.Status().Failures) > 0 {
		t.Errorf("%d open files became %d, with the failures %v", before, after, m.Status().Failures)
	}
}

func TestAManagerNamesAMissingTPMAndReplacesALostKey(t *testing.T) {
	chip, device, _ := start(t)
	cluster := fake.New(fake.Config{Decide: fake.ApproveAll})
	m := newManager(t, cluster, device, 20*time.Millisecond)
	first := m.Current()
	chip.Stop()
	testrun.Await(t, "the fault", func() bool { return strings.Contains(fmt.Sprint(m.Status().KeyErr), "is missing") })
	chip.Resume()
	testrun.Await(t, "its end", func() bool { return m.Status().KeyErr == nil })
	if m.Current() != first {
		t.Error("the certificate was replaced")
	}
	chip.Run("tpm2_clear")
	testrun.Await(t, "a new certificate", func() bool { return m.Status().Rotations[manager.Rejected] == 1 })
	wantSigns(t, m.Current().PrivateKey.(crypto.Signer))
	if got := len(cluster.Requests()); got != 2 {
		t.Errorf("%d requests", got)
	}
}
