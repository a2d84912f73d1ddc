package agent

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"path/filepath"
	"reflect"
	"strings"
	"time"

	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/connpool"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kubeconfig"
	"github.com/certrotor/certrotor/manager"
)

// MaxEntries is the most that one Agent keeps. Each holds two or three files open.
const MaxEntries = 5000

// Config lists what a host needs. It must have at least one entry: a Node, a
// KeyPair, a Certificate or a Trust.
type Config struct {
	// Dir is the folder of each entry that names none. The commands status and
	// renew find every entry through it.
	Dir string

	Node         *Node
	KeyPair      *KeyPair
	Certificates []Certificate
	Trust        []Trust

	// Logger is slog.Default() if nil.
	Logger *slog.Logger
}

// An EntryError is a mistake in one of a [Config]'s Certificates or Trust.
type EntryError struct {
	// Index counts through Certificates, and then on through Trust.
	Index int
	Err   error
}

func (e *EntryError) Error() string { return e.Err.Error() }
func (e *EntryError) Unwrap() error { return e.Err }

// An entryConfig is a Node, a KeyPair, a Certificate or a Trust, with its defaults filled in.
type entryConfig interface {
	entryName() string
	validate() error
	// claims lists the names and outputs that no other entry may have. It spells each file's name with claimPath.
	claims(claimPath func(string) string) []string
	// open takes the entry's locks and ports, and adds its parts to in.
	open(in *instance) error
}

// isMain reports whether an entry is one that the Agent cannot do without.
func isMain(config entryConfig) bool {
	switch config.(type) {
	case Node, KeyPair:
		return true
	}
	return false
}

// entries returns the node first, since the others may need it.
func (c Config) entries() (all []entryConfig) {
	if c.Node != nil {
		all = append(all, c.Node.withDefaults(c))
	}
	if c.KeyPair != nil {
		all = append(all, c.KeyPair.withDefaults(c))
	}
	for _, certificate := range c.Certificates {
		all = append(all, certificate.withDefaults(c))
	}
	for i, trust := range c.Trust {
		all = append(all, trust.withDefaults(c, i))
	}
	return all
}

// Validate reports the first mistake that shows without a write or a connection.
func (c Config) Validate() error {
	entries := c.entries()
	if len(entries) == 0 {
		return errors.New("there is nothing to keep: no node, certificate or CA bundle")
	}
	if len(entries) > MaxEntries {
		return fmt.Errorf("there are %d entries, and the limit is %d; run several agents", len(entries), MaxEntries)
	}
	owners, paths := map[string]string{}, pathResolver{dirs: map[string]string{}}
	firstListed := len(entries) - len(c.Certificates) - len(c.Trust)
	for i, entry := range entries {
		claims, err := entry.claims(paths.resolve), entry.validate()
		for _, claim := range claims {
			if owner, taken := owners[claim]; taken && err == nil {
				err = fmt.Errorf("%s already belongs to the entry %q; give each entry its own", claim, owner)
			}
		}
		if err != nil && i >= firstListed {
			return &EntryError{i - firstListed, err}
		} else if err != nil {
			return err
		}
		for _, claim := range claims {
			owners[claim] = entry.entryName()
		}
	}
	return nil
}

// claimName ignores letter case, as some file systems do.
func claimName(name string) string { return fmt.Sprintf("the name %q", strings.ToLower(name)) }

// A pathResolver gives each way to write a path one spelling, whether or not it exists yet.
// Once a disk has hung, it follows no further links.
type pathResolver struct {
	dirs map[string]string
	hung bool
}

func (r *pathResolver) resolve(path string) string {
	path, _ = filepath.Abs(path)
	dir := filepath.Dir(path)
	if r.dirs[dir] == "" && !r.hung {
		resolved := make(chan string, 1)
		go func() { resolved <- followLinks(dir) }()
		select {
		case r.dirs[dir] = <-resolved:
		case <-time.After(time.Second):
			r.hung = true
		}
	}
	return filepath.Join(cmp.Or(r.dirs[dir], dir), filepath.Base(path))
}

func followLinks(path string) string {
	target, err := filepath.EvalSymlinks(path)
	if parent := filepath.Dir(path); err != nil && parent != path {
		return filepath.Join(followLinks(parent), filepath.Base(path))
	}
	return cmp.Or(target, path)
}

// Credentials reach a cluster. An entry without any uses the identity and the
// connection of the Node, or the pod's service account if there is no Node.
type Credentials interface {
	// RESTConfig is called again before requests, so that a replaced token works.
	// Entries whose Credentials are equal share one connection.
	RESTConfig() (*rest.Config, error)
}

// A Kubeconfig is [Credentials] from a file. Without a Path it looks where kubectl does, and then for the pod's service account.
type Kubeconfig struct{ Path, Context string }

// RESTConfig reads the files.
func (k Kubeconfig) RESTConfig() (*rest.Config, error) { return kubeconfig.Find(k.Path, k.Context) }

// Static is [Credentials] from a config that the program has made.
type Static struct{ Config *rest.Config }

// RESTConfig returns Config.
func (s Static) RESTConfig() (*rest.Config, error) {
	if s.Config == nil {
		return nil, errors.New("the static credentials have no Config")
	}
	return s.Config, nil
}

// defaultCredentials hold the Node, so that an entry changes along with the node whose connection it shares.
type defaultCredentials struct{ node *Node }

func (c Config) defaultCredentials() Credentials {
	if c.Node == nil {
		return defaultCredentials{}
	}
	return defaultCredentials{new(*c.Node)}
}

func (defaultCredentials) RESTConfig() (*rest.Config, error) { return rest.InClusterConfig() }

// restConfig returns a config that sends through the Conn of connect.
func (a *Agent) restConfig(credentials Credentials) (*rest.Config, error) {
	conn, err := a.connect(credentials)
	if err != nil {
		return nil, err
	}
	return conn.RESTConfig(), nil
}

// connect returns a Conn that reads the credentials afresh. Equal Credentials share one.
func (a *Agent) connect(credentials Credentials) (*kube.Conn, error) {
	if shared, ok := credentials.(defaultCredentials); ok && shared.node != nil {
		return kube.Open(a.nodeConfig)
	}
	if !reflect.ValueOf(credentials).Comparable() {
		return kube.Open(credentials.RESTConfig)
	}
	if kept, ok := a.conns.Load(credentials); ok {
		conn := kept.(*kube.Conn)
		return conn, conn.Check()
	}
	conn, err := kube.Open(credentials.RESTConfig)
	if err != nil {
		return nil, err
	}
	kept, _ := a.conns.LoadOrStore(credentials, conn)
	return kept.(*kube.Conn), nil
}

// nodeConfig sends over the node's own connection.
func (a *Agent) nodeConfig() (*rest.Config, error) {
	host := a.node.Load()
	if host == nil {
		return nil, errors.New("the node is not running")
	}
	config := host.RESTConfig()
	if client := host.Client(); client != nil {
		config.Wrap(func(next http.RoundTripper) http.RoundTripper { return afterBootstrap(client, next) })
	}
	return config, nil
}

// afterBootstrap holds requests back while the node has no client certificate.
// They would be refused as anonymous, and each entry would then back off.
func afterBootstrap(client *manager.Manager, next http.RoundTripper) connpool.RoundTripFunc {
	return func(request *http.Request) (*http.Response, error) {
		if _, err := client.Wait(request.Context()); err != nil {
			return connpool.Fail(request, fmt.Errorf("the node has no client certificate: %w", err))
		}
		return next.RoundTrip(request)
	}
}
