package certificate

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"

	"k8s.io/client-go/util/keyutil"
	"k8s.io/klog/v2"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/store"
)

// A programStore is the manager's view of the program's Store. As with client-go, that is
// read once, and written at each rotation. If it names its file, that file is watched for damage.
type programStore struct {
	theirs Store
	// memory has what theirs holds, and the pending request if there are no files.
	memory store.Memory
	files  *store.Config
	// inFile means that the current file has held the pair.
	inFile atomic.Bool
	// wanted is the first template's names.
	wanted names.Set
	saved  latest.Signal
}

func openStore(theirs Store) (*programStore, error) {
	s := &programStore{theirs: theirs}
	if theirs == nil {
		return s, nil
	}
	if named, ok := theirs.(FileStore); ok {
		if files, ok := store.Named(named.CurrentPath()); ok && disk.CheckPrefix(files.Prefix) == nil {
			s.files = &files
		}
	}
	pair, err := theirs.Current()
	if _, empty := errors.AsType[*NoCertKeyError](err); empty || err == nil && (pair == nil || len(pair.Certificate) == 0) {
		return s, nil
	}
	if err == nil && pair.Leaf == nil {
		pair = new(*pair)
		pair.Leaf, err = x509.ParseCertificate(pair.Certificate[0])
	}
	return s, cmp.Or(err, s.memory.Save(store.Entry{Pair: pair}))
}

// pair returns what the program's Store holds, or nil.
func (s *programStore) pair() *tls.Certificate {
	state, _ := s.memory.Load()
	return cmp.Or(state.Current, new(store.Entry)).Pair
}

func sameLeaf(a, b *tls.Certificate) bool { return a != nil && b != nil && a.Leaf.Equal(b.Leaf) }

func (s *programStore) Load() (store.State, error) {
	state, _ := s.memory.Load()
	if s.files != nil {
		s.readFiles(&state)
	}
	// With no record of the request, a name that the signer added must not cost a new one at each start.
	if c := state.Current; c != nil && c.Requested == nil && len(s.wanted.Without(names.Of(c.Pair.Leaf))) == 0 {
		state.Current = &store.Entry{Pair: c.Pair, Requested: s.wanted}
	}
	return state, nil
}

func (s *programStore) Watch(ctx context.Context, changed func()) {
	if s.files != nil {
		store.Watch(ctx, *s.files, changed)
	}
}

// readFiles adds what only the files tell: the pending request, the notes, damage, and another process's certificate.
func (s *programStore) readFiles(state *store.State) {
	onDisk, err := store.Read(*s.files)
	if err != nil {
		return
	}
	if _, err := os.Stat(s.files.CurrentPath()); err != nil {
		onDisk.Current = nil
	}
	state.Pending = onDisk.Pending
	switch found := cmp.Or(onDisk.Current, new(store.Entry)); {
	case sameLeaf(found.Pair, s.pair()) && !isUnreadable(*s.files):
		s.inFile.Store(true)
		if state.Current.Requested == nil {
			state.Current = found
		}
	case !s.inFile.Load():
	case found.Pair == nil || isUnreadable(*s.files):
		state.Current, state.Damage = nil, onDisk.Damage
	default:
		state.Current = found
		_ = s.memory.Save(*found)
	}
}

// isUnreadable reports whether a kubeconfig that names the current file would fail.
func isUnreadable(files store.Config) bool {
	_, err := tls.LoadX509KeyPair(files.CurrentPath(), files.CurrentPath())
	return err != nil
}

func (s *programStore) Save(entry store.Entry) error {
	// Stores expect the key in SEC 1 or PKCS #1, as client-go gives it.
	key, err := keyutil.MarshalPrivateKeyToPEM(entry.Pair.PrivateKey)
	if err != nil {
		return err
	}
	return s.update(entry, pemfile.EncodeCertificates(entry.Pair.Certificate...), key)
}

func (s *programStore) update(entry store.Entry, cert, key []byte) (err error) {
	if ours, ok := s.theirs.(*fileStore); ok {
		err = ours.save(entry) // This keeps the notes.
	} else if s.theirs != nil {
		// client-go serves what the store returns, which may have a longer chain.
		var kept *tls.Certificate
		if kept, err = s.theirs.Update(cert, key); kept != nil && len(kept.Certificate) > 1 && bytes.Equal(kept.Certificate[0], entry.Pair.Leaf.Raw) {
			entry.Pair = new(*entry.Pair)
			entry.Pair.Certificate = kept.Certificate
		}
	}
	if err != nil {
		return err
	}
	s.inFile.Store(s.files != nil && !isUnreadable(*s.files))
	defer s.saved.Send()
	return s.memory.Save(entry)
}

func (s *programStore) SavePending(pending *store.Pending) error {
	if s.files == nil {
		return s.memory.SavePending(pending)
	}
	return withLock(*s.files, func(files *store.Files) error { return files.SavePending(pending) })
}

// withLock locks the files for one call alone: programs open several stores on one folder, and close none.
// It waits up to two seconds for another call.
func withLock(config store.Config, use func(*store.Files) error) error {
	var files *store.Files
	if err := retry.Briefly(store.ErrLocked, 200).Do(context.Background(), func() (err error) { files, err = store.Open(config); return err }); err != nil {
		return err
	}
	return errors.Join(use(files), files.Close())
}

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

// Current mends a current file that is damaged or was left half switched, since callers go on to read that file.
func (s *fileStore) Current() (*tls.Certificate, error) {
	config := s.config()
	state, err := store.Read(config)
	_, currentErr := os.Lstat(config.CurrentPath())
	_, updatedErr := os.Lstat(filepath.Join(config.Dir, config.Prefix+"-updated.pem"))
	if err == nil && (currentErr == nil || updatedErr == nil) && isUnreadable(config) {
		err = withLock(config, func(files *store.Files) (err error) {
			if state, err = files.Load(); err == nil && state.Current != nil && isUnreadable(config) {
				return files.Save(*state.Current)
			}
			return err
		})
	}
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
		err = s.save(store.Entry{Pair: pair})
	}
	if err != nil {
		return nil, err
	}
	return pair, nil
}

func (s *fileStore) save(entry store.Entry) error {
	return withLock(s.files, func(files *store.Files) error { return files.Save(entry) })
}
