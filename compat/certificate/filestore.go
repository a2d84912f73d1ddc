package certificate

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"os"
	"path/filepath"
	"slices"

	"k8s.io/klog/v2"

	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/store"
)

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
