// Package trust carries a CA bundle from sources, such as a ConfigMap, to
// targets, such as a file on a node or a webhook's caBundle.
//
// A [Syncer] merges its sources and keeps each target right. A source that is
// empty, damaged or missing keeps its last good content, and only certificates
// ever reach a target. A [Webhook] serves a mounted Secret, and changes the
// caBundle and the certificate in the order that fails no request.
//
// # Sources
//
// Sources merge in order, without duplicates, up to 4 MiB. One that has only expired CAs at the start holds up no other.
// A single source arrives byte for byte if it has nothing but certificates and remarks that cannot be part of a key.
//
// # Targets
//
// A failing target is tried again after 1 to 30 seconds. Another writer's change is undone three times at once, and then with that back-off.
//
// A file or a key with a private key in it is never replaced. Until it has held the bundle once in this run, it must also be empty,
// or hold CAs of which the bundle lacks at most two. That spares a system's roots. A file keeps its mode, and a link is followed.
//
// SFTP uses no password, agent or ~/.ssh/config, and matches known_hosts as OpenSSH does. It compares the file every five to six minutes.
// OpenSSH for Windows up to 8.1 removes the old file before it renames, so a reader there can find none for a moment.
//
// In a configuration that calls several hosts, a webhook with a URL may be someone else's. It is left alone unless one with its host
// has a CA from the sources, or the placeholder Cg==. Comments in a caBundle record which CAs came from the sources, and when one left.
// Replicas need an overlap that is longer than one can lag behind another.
package trust

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/object"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/trust/internal/bundle"
	"github.com/certrotor/certrotor/trust/internal/cabundle"
	"github.com/certrotor/certrotor/trust/internal/localfile"
	"github.com/certrotor/certrotor/trust/internal/sftp"
)

// DefaultOverlap is how long a CA stays in a caBundle after it has left the sources.
const DefaultOverlap = time.Hour

// A Source names PEM certificates to read, in one of these forms:
//
//	file:PATH
//	configmap:NAMESPACE/NAME/KEY
//	secret:NAMESPACE/NAME/KEY
//	clustertrustbundle:SIGNER
type Source string

// A Target names a place for the bundle, in one of these forms:
//
//	file:PATH
//	sftp://USER@HOST[:PORT]/PATH
//	configmap:NAMESPACE/NAME/KEY
//	secret:NAMESPACE/NAME/KEY
//	mutatingwebhook:NAME
//	validatingwebhook:NAME
//	crd:NAME
//	apiservice:NAME
type Target string

// Config describes a [Syncer]. It needs at least one source. Without a
// target, it only follows them for [Syncer.Bundle].
type Config struct {
	Sources []Source
	Targets []Target
	// Local, if set, is a further source.
	Local LocalSource
	// Overlap is how long a CA stays in caBundle targets after it has left the
	// sources. Nil means [DefaultOverlap]; zero is for a compromised CA.
	Overlap *time.Duration
	// Cluster returns the credentials. It is called only if a source or a target is in
	// the cluster: by [New], and again before requests, so that a replaced token takes
	// effect. The default is [rest.InClusterConfig].
	Cluster func() (*rest.Config, error)
	// SSHKeyFile is the private key for SFTP targets. The default is the first
	// of id_ed25519, id_ecdsa and id_rsa in ~/.ssh. It is read for each connection.
	SSHKeyFile string
	// KnownHostsFile has the host keys of SFTP targets. The default is
	// ~/.ssh/known_hosts. It is read for each connection.
	KnownHostsFile string
	// Logger defaults to slog.Default().
	Logger *slog.Logger
}

// A LocalSource has CAs that this program makes or reads. A [Syncer] is one.
type LocalSource interface {
	// Bundle returns PEM, or nil while there is none.
	Bundle() []byte
	// Changed returns a channel that is closed when that may next differ.
	Changed() <-chan struct{}
}

// A builder turns the names of sources and targets into working ones.
type builder struct {
	config      Config
	overlap     time.Duration
	conn        *kube.Conn
	sourceFiles []string
}

func (b *builder) source(name Source) (source, error) {
	switch kind, place, _ := strings.Cut(string(name), ":"); strings.ToLower(kind) {
	case "file":
		path, err := localPath(place)
		b.sourceFiles = append(b.sourceFiles, path)
		return fileSource(path), err
	case "configmap":
		return newKeySource(b, configMapKeys(), place)
	case "secret":
		return newKeySource(b, secretKeys(), place)
	case "clustertrustbundle":
		return newSignerSource(b, place)
	}
	return nil, errors.New("write it as file:PATH, configmap:NAMESPACE/NAME/KEY, secret:NAMESPACE/NAME/KEY or clustertrustbundle:SIGNER")
}

func (b *builder) target(name Target, log *slog.Logger) (target, error) {
	kind, place, _ := strings.Cut(string(name), ":")
	switch strings.ToLower(kind) {
	case "file":
		path, err := localPath(place)
		if err == nil && slices.Contains(b.sourceFiles, path) {
			err = errors.New("it is also a source, so no CA could ever leave it; write to another file")
		}
		return &localfile.Target{Path: path}, err
	case "configmap":
		return newKeyTarget(b, configMapKeys(), name)
	case "secret":
		return newKeyTarget(b, secretKeys(), name)
	case "sftp":
		return sftp.New(place, b.config.SSHKeyFile, b.config.KnownHostsFile)
	}
	objectKind, ok := cabundle.KindOf(strings.ToLower(kind))
	if !ok {
		return nil, errors.New("write it as file:PATH, sftp://USER@HOST[:PORT]/PATH, configmap:NAMESPACE/NAME/KEY, secret:NAMESPACE/NAME/KEY, " +
			"mutatingwebhook:NAME, validatingwebhook:NAME, crd:NAME or apiservice:NAME")
	}
	if err := object.CheckName(place); err != nil {
		return nil, err
	}
	conn, err := b.connect()
	if err != nil {
		return nil, err
	}
	return cabundle.New(conn, objectKind, place, b.overlap, log), nil
}

func (b *builder) connect() (*kube.Conn, error) {
	if b.conn != nil {
		return b.conn, nil
	}
	credentials := b.config.Cluster
	if credentials == nil {
		credentials = rest.InClusterConfig
	}
	var err error
	b.conn, err = kube.Open(credentials)
	return b.conn, err
}

// localPath also takes what follows "file:" in a URL, such as ///C:/k/ca.crt.
func localPath(path string) (string, error) {
	if path == "" {
		return "", errors.New("the path is missing")
	}
	if rooted, isURL := strings.CutPrefix(path, "///"); isURL {
		path = rooted
		if !filepath.IsAbs(path) {
			path = "/" + path
		}
	}
	return filepath.Abs(path)
}

// withoutUser makes a refused name fit to print: it may be a URL with a password.
func withoutUser(name string) string {
	scheme, address, _ := strings.Cut(name, ":")
	if at := strings.LastIndex(address, "@"); at >= 0 && strings.Contains(address[:at], ":") {
		return scheme + "://…" + address[at:]
	}
	return name
}

// A Syncer keeps targets in step with sources. It is safe for concurrent use,
// and several may run against the same targets.
//
// It writes nothing until every source has been good once, since a part of the
// bundle would take CAs away from the targets.
type Syncer struct {
	sources       []*sourceLoop
	targets       []*targetLoop
	conn          *kube.Conn
	running       atomic.Bool
	bundle        latest.Value[bundle.Bundle]
	statusChanged latest.Signal
	// merging guards the sources' last bundles, and mergeFault.
	merging    sync.Mutex
	mergeFault retry.Fault
	log        *slog.Logger
}

// New checks config. It opens no connection and writes nothing.
func New(config Config) (*Syncer, error) {
	b := builder{config: config, overlap: *cmp.Or(config.Overlap, new(DefaultOverlap))}
	switch {
	case len(config.Sources) == 0 && config.Local == nil:
		return nil, errors.New("trust: at least one source is required")
	case b.overlap < 0:
		return nil, errors.New("the overlap is negative; use 0 to drop a CA at once")
	}
	s := &Syncer{log: cmp.Or(config.Logger, slog.Default())}
	for _, name := range distinct(config.Sources) {
		source, err := b.source(name)
		if err != nil {
			return nil, fmt.Errorf("source %s: %w", withoutUser(string(name)), err)
		}
		in := &sourceLoop{source: source}
		in.start(s, "source", string(name))
		if keepsRetiredCAs(name) {
			in.log.Warn("this ConfigMap keeps a retired CA until it expires; to withdraw one, use a source of your own")
		}
		s.sources = append(s.sources, in)
	}
	if config.Local != nil {
		in := &sourceLoop{source: localSource(config.Local)}
		in.start(s, "source", "local")
		s.sources = append(s.sources, in)
	}
	for _, name := range distinct(config.Targets) {
		target, err := b.target(name, s.log.With("target", string(name)))
		if err != nil {
			return nil, fmt.Errorf("target %s: %w", withoutUser(string(name)), err)
		}
		out := &targetLoop{target: target, changed: latest.NewWakeup()}
		out.start(s, "target", string(name))
		s.targets = append(s.targets, out)
	}
	s.conn = b.conn
	return s, nil
}

func distinct[T comparable](all []T) (some []T) {
	for _, one := range all {
		if !slices.Contains(some, one) {
			some = append(some, one)
		}
	}
	return some
}

// Run keeps the targets right until ctx ends, and then returns nil. Faults are
// logged, shown in [Syncer.Status] and tried again.
func (s *Syncer) Run(ctx context.Context) error {
	return s.exclusively(func() error {
		var running sync.WaitGroup
		for _, in := range s.sources {
			running.Go(func() { s.follow(ctx, in) })
		}
		for _, out := range s.targets {
			running.Go(func() { out.watch(ctx) })
			running.Go(func() { out.run(ctx, &s.bundle) })
		}
		running.Wait()
		return nil
	})
}

// Bundle returns the merged CAs as PEM that Go's own reader takes whole. It is
// nil until every source has been good once.
func (s *Syncer) Bundle() []byte {
	if b := s.bundle.Load(); b != nil {
		return bytes.Clone(b.Text)
	}
	return nil
}

// Changed returns a channel that is closed at the bundle's next change. Call it
// before [Syncer.Bundle] to miss nothing.
func (s *Syncer) Changed() <-chan struct{} { return s.bundle.Changed() }

func (s *Syncer) exclusively(run func() error) error {
	if !s.running.CompareAndSwap(false, true) {
		return errors.New("trust: Run or Once is already running")
	}
	defer s.running.Store(false)
	if s.conn != nil {
		defer s.conn.CloseIdle()
	}
	return run()
}

// Once reads each source and syncs each target a single time, and returns every
// fault. If a source is of no use, it writes nothing. A CA in its overlap goes
// with the first run after the overlap has ended.
func (s *Syncer) Once(ctx context.Context) error {
	return s.exclusively(func() error {
		var running sync.WaitGroup
		for _, in := range s.sources {
			running.Go(func() {
				for next, err := range in.source(ctx) {
					_ = s.take(in, next, err)
					break
				}
			})
		}
		running.Wait()
		if err := cmp.Or(ctx.Err(), faults(s.Status().Sources)); err != nil {
			return err
		}
		for _, out := range s.targets {
			running.Go(func() {
				result, err := out.sync(ctx, s.bundle.Load())
				out.record(result.Wrote, err)
			})
		}
		running.Wait()
		return faults(s.Status().Targets)
	})
}
