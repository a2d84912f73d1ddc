package certificate

import (
	"bytes"
	"cmp"
	"context"
	"crypto"
	"crypto/ecdsa"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"k8s.io/client-go/util/keyutil"
	"k8s.io/klog/v2"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

// nativeStore also returns how often to load it.
func nativeStore(s Store) (manager.Store, time.Duration) {
	switch s := s.(type) {
	case nil:
		return new(store.Memory), 0
	case *fileStore:
		return s, wallclock.FilePoll
	}
	return &ownStore{theirs: s}, 0
}

// An ownStore is a program's own Store. That has room for a pair alone, so the rest stays in memory.
type ownStore struct {
	store.Memory
	theirs Store
	// wanted is the first template's names.
	wanted names.Set
}

func (s *ownStore) Load() (store.State, error) {
	state, _ := s.Memory.Load()
	pair, err := s.theirs.Current()
	if _, empty := errors.AsType[*NoCertKeyError](err); empty || err == nil && (pair == nil || len(pair.Certificate) == 0) {
		return store.State{Pending: state.Pending}, nil
	} else if err != nil {
		return store.State{}, err
	}
	if state.Current == nil || !bytes.Equal(state.Current.Pair.Certificate[0], pair.Certificate[0]) {
		state.Current = &store.Entry{Pair: pair}
		// With no record of the request, a name that the signer added must not cost a new one at each start.
		if leaf, err := x509.ParseCertificate(pair.Certificate[0]); err == nil && len(s.wanted.Without(names.Of(leaf))) == 0 {
			state.Current.Requested = s.wanted
		}
	}
	return state, nil
}

func (s *ownStore) Save(entry store.Entry) error {
	// Stores expect the key in SEC 1 or PKCS #1, as client-go gives it.
	key, err := keyutil.MarshalPrivateKeyToPEM(entry.Pair.PrivateKey)
	if err == nil {
		_, err = s.theirs.Update(pemfile.EncodeCertificates(entry.Pair.Certificate...), key)
	}
	if err != nil {
		return err
	}
	return s.Memory.Save(entry)
}

// bootstrapPair goes into an empty store too, since a kubeconfig may name that store's file.
func (a *adapter) bootstrapPair() (*tls.Certificate, error) {
	c := a.config
	if len(c.BootstrapCertificatePEM) == 0 || len(c.BootstrapKeyPEM) == 0 {
		return nil, nil
	}
	pair, err := pemfile.ParsePair(nil, c.BootstrapCertificatePEM, c.BootstrapKeyPEM)
	if c.CertificateStore != nil {
		stored, storeErr := c.CertificateStore.Current()
		if stored != nil {
			return pair, nil // A bad bootstrap pair is not needed.
		}
		if _, empty := errors.AsType[*NoCertKeyError](storeErr); empty && err == nil {
			if _, err := c.CertificateStore.Update(c.BootstrapCertificatePEM, c.BootstrapKeyPEM); err != nil {
				a.native.Logger.Warn("cannot store the bootstrap pair", "error", err)
			}
		}
	}
	if err != nil {
		return nil, fmt.Errorf("the bootstrap pair: %w", err)
	}
	return pair, nil
}

// A generator is the keys.Provider for [Config.GenerateKey]. One goroutine uses it at a time.
type generator struct {
	generate func() (crypto.Signer, error)
	next     crypto.Signer
}

// peek returns the key that Generate will.
func (g *generator) peek() (key crypto.Signer, err error) {
	g.next, err = g.Generate()
	return g.next, err
}

func (g *generator) Generate() (crypto.Signer, error) {
	if key := g.next; key != nil {
		g.next = nil
		return key, nil
	}
	if g.generate == nil {
		return csr.P256.Generate()
	}
	key, err := g.generate()
	if err := cmp.Or(err, checkStrength(key)); err != nil {
		return nil, err
	}
	return key, nil
}

func checkStrength(key crypto.Signer) error {
	switch key := key.(type) {
	case *rsa.PrivateKey:
		if key != nil && key.N.BitLen() >= 2048 {
			return nil
		}
	case *ecdsa.PrivateKey:
		if key != nil && key.Params().BitSize >= 256 {
			return nil
		}
	}
	return errors.New("GenerateKey must return an RSA key of at least 2048 bits, or an ECDSA key of at least 256")
}

// Encode takes any plain key, so that a pending one is always resumed.
func (*generator) Encode(key crypto.Signer) (*pem.Block, error) {
	der, err := x509.MarshalPKCS8PrivateKey(key)
	return &pem.Block{Type: "PRIVATE KEY", Bytes: der}, err
}

func (*generator) Decode(*pem.Block) (crypto.Signer, error) { return nil, errors.ErrUnsupported }

// A FileStore is a Store in the kubelet's layout.
type FileStore interface {
	Store
	// CurrentPath is the file with the current chain and its key.
	CurrentPath() string
}

// A fileStore locks its files for each call alone: programs open several on one folder, and close none.
type fileStore struct {
	files store.Config
	// firstPairs are the certificate and key files to start from, in order.
	firstPairs [][2]string
	log        klog.Logger
}

// NewFileStore keeps PREFIX-current.pem in certDirectory. Without that file, it starts from
// certFile with keyFile, or else from PREFIX.crt in certDirectory with PREFIX.key in keyDirectory.
func NewFileStore(pairNamePrefix, certDirectory, keyDirectory, certFile, keyFile string) (FileStore, error) {
	return NewFileStoreWithLogger(klog.Background(), pairNamePrefix, certDirectory, keyDirectory, certFile, keyFile)
}

// NewFileStoreWithLogger is [NewFileStore] with a logger for damaged files.
func NewFileStoreWithLogger(logger klog.Logger, pairNamePrefix, certDirectory, keyDirectory, certFile, keyFile string) (FileStore, error) {
	return &fileStore{
		files: store.Config{Dir: cmp.Or(certDirectory, "."), Prefix: pairNamePrefix}, log: logger,
		firstPairs: [][2]string{
			{certFile, keyFile},
			{filepath.Join(certDirectory, pairNamePrefix+".crt"), filepath.Join(keyDirectory, pairNamePrefix+".key")},
		},
	}, nil
}

func (s *fileStore) config() store.Config {
	config := s.files
	for _, pair := range slices.Backward(s.firstPairs) {
		_, certErr := os.Stat(pair[0])
		_, keyErr := os.Stat(pair[1])
		if certErr == nil && keyErr == nil {
			config.CertFile, config.KeyFile = pair[0], pair[1]
		}
	}
	return config
}

func (s *fileStore) CurrentPath() string { return s.files.CurrentPath() }

func (s *fileStore) Current() (*tls.Certificate, error) {
	state, err := store.Read(s.config())
	if state.Damage != nil {
		s.log.Info("Passed over damaged files", "err", state.Damage)
	}
	switch {
	case err != nil:
		return nil, err
	case state.Current == nil:
		return nil, new(NoCertKeyError("no certificate and key in " + s.CurrentPath()))
	}
	return state.Current.Pair, nil
}

func (s *fileStore) Update(cert, key []byte) (*tls.Certificate, error) {
	pair, err := pemfile.ParsePair(nil, cert, key)
	if err == nil {
		err = s.Save(store.Entry{Pair: pair})
	}
	if err != nil {
		return nil, err
	}
	return pair, nil
}

// Load also reads a folder that it cannot write.
func (s *fileStore) Load() (state store.State, err error) {
	err = s.locked(func(files *store.Files) (err error) { state, err = files.Load(); return err })
	if err != nil {
		return store.Read(s.config())
	}
	return state, nil
}

func (s *fileStore) Save(entry store.Entry) error {
	return s.locked(func(files *store.Files) error { return files.Save(entry) })
}

func (s *fileStore) SavePending(pending *store.Pending) error {
	return s.locked(func(files *store.Files) error { return files.SavePending(pending) })
}

// locked waits up to two seconds for another call on the same files.
func (s *fileStore) locked(use func(*store.Files) error) error {
	var files *store.Files
	if err := retry.Briefly(store.ErrLocked, 200).Do(context.Background(), func() (err error) { files, err = store.Open(s.config()); return err }); err != nil {
		return err
	}
	return errors.Join(use(files), files.Close())
}
