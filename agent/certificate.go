package agent

import (
	"cmp"
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/jitter"
	"github.com/certrotor/certrotor/keys"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
	"github.com/certrotor/certrotor/store/secret"
)

// A Certificate is one for any signer, subject and names.
type Certificate struct {
	// Name starts the names of its files, and labels its status, logs and metrics.
	Name     string
	Spec     csr.Spec
	Template csr.Template
	KeyType  csr.KeyType
	// Keys, if set, makes and holds the keys in place of KeyType.
	Keys   keys.Provider
	Window jitter.Window

	// Dir keeps it, with Keep generations. They default to the Agent's Dir, and three.
	Dir  string
	Keep int
	// Secret, if set, keeps it in place of Dir, and lets replicas share it. A Dir then gets only its status.
	Secret types.NamespacedName

	Credentials Credentials
	Output      Output
}

func (c Certificate) withDefaults(config Config) Certificate {
	c.Dir, c.Credentials = cmp.Or(c.Dir, config.Dir), cmp.Or(c.Credentials, config.defaultCredentials())
	return c
}

func (c Certificate) entryName() string { return c.Name }

func (c Certificate) inSecret() bool { return c.Secret != types.NamespacedName{} }

func (c Certificate) files() store.Config {
	return store.Config{Dir: c.Dir, Prefix: c.Name, Keep: c.Keep, Keys: c.Keys}
}

func (c Certificate) validate() error {
	_, templateErr := c.Template.Normalize()
	if err := errors.Join(disk.CheckPrefix(c.Name), c.Spec.Validate(), templateErr, c.KeyType.Validate(), c.Window.Validate(), c.Output.validate(c.Keys)); err != nil {
		return err
	}
	switch {
	case c.Dir == "" && !c.inSecret():
		return errors.New("no folder or Secret for the certificate is named")
	case c.inSecret() && len(validation.IsDNS1123Label(c.Secret.Namespace))+len(validation.IsDNS1123Subdomain(c.Secret.Name)) > 0:
		return fmt.Errorf("%q cannot name a Secret; write NAMESPACE/NAME, in lower-case letters, digits and dashes", c.Secret)
	case c.Keep < 0:
		return fmt.Errorf("cannot keep %d generations; keep at least 1", c.Keep)
	}
	return nil
}

func (c Certificate) claims(claimPath func(string) string) []string {
	if c.inSecret() {
		return append(c.Output.claims(claimPath), claimName(c.Name), "the Secret "+c.Secret.String())
	}
	return append(c.Output.claims(claimPath), claimName(c.Name), claimPath(c.files().CurrentPath()))
}

func (c Certificate) open(in *instance) error {
	a := in.agent
	// Credentials that cannot work are refused before they leave a folder behind.
	conn, err := a.connect(c.Credentials)
	if err != nil {
		return err
	}
	config := manager.Config{
		Spec: c.Spec, Template: new(c.Template), KeyType: c.KeyType, Keys: c.Keys, Window: c.Window,
		Client: kube.CSRs().On(conn, ""), Logger: a.log.With("certificate", c.Name),
	}
	if config.Store, err = c.openStore(in, conn); err != nil {
		return err
	}
	m, err := manager.New(config)
	if err != nil {
		return err
	}
	in.add(&part{run: m.Run})
	in.keep(&certificate{name: c.Name, manager: m, files: c.files(), secret: c.Secret, window: c.Window})
	return c.Output.open(in, in.certificates[0].source())
}

func (c Certificate) openStore(in *instance, conn *kube.Conn) (manager.Store, error) {
	if c.inSecret() {
		return secret.New(secret.Config{Name: c.Secret.Name, Keys: c.Keys, Client: kube.Secrets().On(conn, c.Secret.Namespace)})
	}
	if err := in.yieldToKubelet(in.agent.log, c.files()); err != nil {
		return nil, err
	}
	files, err := store.Open(c.files())
	if err != nil {
		return nil, err
	}
	in.add(&part{close: func() { _ = files.Close() }})
	return files, nil
}
