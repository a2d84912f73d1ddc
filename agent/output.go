package agent

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/agent/deliver"
	"github.com/certrotor/certrotor/internal/agent/httpserver"
	"github.com/certrotor/certrotor/keys"
	"github.com/certrotor/certrotor/metrics"
	"github.com/certrotor/certrotor/reload"
	"github.com/certrotor/certrotor/trust"
)

// Output hands a certificate to other programs. It never holds up a rotation.
// The zero Output does nothing.
type Output struct {
	// Dir gets tls.crt and tls.key, and the files of CAs and Formats. They all switch together.
	// Those with a key have this Mode, which is 0600 if zero. Owner and Group are names or numbers.
	Dir          string
	Mode         fs.FileMode
	Owner, Group string
	// CAs, if set, names the sources of ca.crt, for Dir and for a [Certificate]'s Secret. A change runs the hooks.
	// A Certificate whose issuer leaves them is replaced.
	CAs     []trust.Source
	Formats []Format
	// PasswordFile has the password of [PKCS12].
	PasswordFile string

	// Commands run in the system's shell after each change, in order, with the
	// certificate's facts in variables such as CERT_FILE and CERT_NOT_AFTER.
	Commands []string
	// PIDFile names a process that then gets Signal, which is HUP if empty.
	PIDFile, Signal string
	// HookTimeout limits each try of a command, and is 30 seconds if zero.
	HookTimeout time.Duration
	// HookRetries is the number of tries after the first. Nil means five.
	HookRetries *int

	// Serve is a host:port on which to answer /healthz over HTTPS with the certificate.
	Serve string
	// ClientCAFile makes Serve require a client certificate from a CA in this file, which is followed.
	ClientCAFile string
}

// A Format is a further way to write a certificate.
type Format string

// The formats.
const (
	// Combined is tls-combined.pem, with the key and then the chain.
	Combined Format = "combined"
	// PKCS12 is keystore.p12 and, if there are CAs, truststore.p12.
	PKCS12 Format = "pkcs12"
)

// A source is a certificate that an Output follows.
type source struct {
	name string
	pair interface {
		deliver.Source
		reload.ServerSource
	}
	keys keys.Provider
	// certFile and keyFile are empty if the pair is in no file.
	certFile, keyFile string
	// marker, if set, records that the hooks have run.
	marker string
	// cas follows Output.CAs, and refresh keeps a Secret up to date. Either may be nil.
	cas     *trust.Syncer
	refresh func(context.Context) error
}

var errCAsGoNowhere = errors.New("the CAs for ca.crt need an output folder or a Secret")

func (o Output) delivers() bool { return o.Dir != "" || len(o.Commands) > 0 || o.PIDFile != "" }

func (o Output) validate(provider keys.Provider) error {
	switch {
	case o.Dir != "" && provider != nil:
		return errors.New("a key in a TPM or another key provider cannot be copied to an output folder; drop one of the two")
	case o.Mode&0o002 != 0:
		return fmt.Errorf("the mode %#o would let everyone replace the key; write it in octal, like 0o640", uint32(o.Mode))
	case slices.ContainsFunc(o.Formats, func(f Format) bool { return f != Combined && f != PKCS12 }):
		return fmt.Errorf("the formats are %q; use pkcs12 or combined", o.Formats)
	case slices.Contains(o.Formats, PKCS12) != (o.PasswordFile != ""):
		return errors.New("the format pkcs12 and a password file need each other")
	case o.Dir == "" && len(o.Formats) > 0:
		return errors.New("a format needs an output folder")
	case o.HookTimeout < 0 || o.HookRetries != nil && *o.HookRetries < 0:
		return errors.New("the hooks' time limit and retries cannot be negative")
	case o.ClientCAFile != "" && o.Serve == "":
		return errors.New("a client CA file needs an address to serve on")
	}
	_, err := o.deliveryConfig()
	if err == nil && len(o.CAs) > 0 {
		err = validateTrust(trust.Config{Sources: o.CAs})
	}
	if _, addressErr := httpserver.ParseAddress(o.Serve); err == nil && addressErr != nil && o.Serve != "" {
		return badAddress(addressErr)
	}
	return err
}

func (o Output) claims(claimPath func(string) string) (claims []string) {
	if o.Dir != "" {
		claims = append(claims, claimPath(filepath.Join(o.Dir, deliver.CertName)), claimPath(filepath.Join(o.Dir, deliver.KeyName)))
	}
	if o.Dir != "" && len(o.CAs) > 0 {
		claims = append(claims, claimPath(filepath.Join(o.Dir, deliver.CAName)))
	}
	if o.Serve != "" {
		claims = append(claims, "the address "+o.Serve)
	}
	return claims
}

func (o Output) deliveryConfig() (config deliver.Config, err error) {
	config = deliver.Config{
		Dir: o.Dir, Mode: cmp.Or(o.Mode, 0o600), Timeout: cmp.Or(o.HookTimeout, 30*time.Second), Retries: *cmp.Or(o.HookRetries, new(5)),
		Combined: slices.Contains(o.Formats, Combined), PasswordFile: o.PasswordFile,
	}
	if config.Owner, err = deliver.UserID(o.Owner); err != nil {
		return config, err
	}
	if config.Group, err = deliver.GroupID(o.Group); err != nil {
		return config, err
	}
	for i, line := range o.Commands {
		config.Hooks = append(config.Hooks, deliver.Command(fmt.Sprint("exec ", i+1), line))
	}
	if o.PIDFile != "" {
		hook, err := deliver.Signal(cmp.Or(o.Signal, "HUP"), o.PIDFile)
		if err != nil {
			return config, err
		}
		config.Hooks = append(config.Hooks, hook)
	}
	return config, nil
}

// followCAs returns nil if the Output has no CAs.
func (o Output) followCAs(in *instance, name string, credentials Credentials) (*trust.Syncer, error) {
	if len(o.CAs) == 0 {
		return nil, nil
	}
	a, label := in.agent, name+"/ca"
	syncer, err := trust.New(trust.Config{Sources: o.CAs, Logger: a.log.With("entry", label), Cluster: func() (*rest.Config, error) { return a.restConfig(credentials) }})
	if err != nil {
		return nil, err
	}
	in.add(&part{run: syncer.Run, collector: func(string) prometheus.Collector { return metrics.NamedTrust(label, syncer.Status) }})
	in.add(in.watched(func() health.Conditions {
		read := endpointCondition(health.SourcesRead, syncer.Status().Sources)
		if read.Passing {
			read.Blocks = health.Freshness // The CAs of an earlier run stay in use.
		}
		return health.Conditions{read}
	}, syncer.StatusChanged))
	return syncer, nil
}

func (o Output) open(in *instance, from source) error {
	if err := o.openDelivery(in, from); err != nil {
		return err
	}
	return o.openServer(in, from)
}

func (o Output) openDelivery(in *instance, from source) error {
	config, err := o.deliveryConfig()
	if err != nil || !o.delivers() && from.refresh == nil {
		return err
	}
	if config.Refresh = from.refresh; from.cas != nil {
		config.CAs = from.cas
	}
	config.Source, config.Name, config.Logger = from.pair, from.name, in.agent.log.With("certificate", from.name)
	config.CertFile, config.KeyFile, config.Keys, config.Marker = from.certFile, from.keyFile, from.keys, from.marker
	delivery, err := deliver.New(config)
	if err != nil {
		return fmt.Errorf("the output folder: %w", err)
	}
	conditions := func() health.Conditions {
		if from.pair.Current() == nil {
			return nil // The certificate's own conditions say why.
		}
		all := delivery.Conditions()
		for i := range all {
			all[i].Certificate = from.name
		}
		return all
	}
	healthy := func(label string) prometheus.Collector {
		options := prometheus.GaugeOpts{Name: "certrotor_delivery_healthy", Help: "0 while --out-dir cannot be written, or a hook fails."}
		if label != "" {
			options.ConstLabels = prometheus.Labels{"name": label}
		}
		return prometheus.NewGaugeFunc(options, func() float64 {
			return oneIf(!slices.ContainsFunc(conditions(), func(c health.Condition) bool { return c.State == health.False }))
		})
	}
	in.add(&part{run: delivery.Run, conditions: conditions, changed: delivery.Changed, close: delivery.Close, collector: healthy})
	return nil
}

func badAddress(err error) error { return fmt.Errorf("%w; serve on a free host:port", err) }

func (o Output) openServer(in *instance, from source) (err error) {
	if o.Serve == "" {
		return nil
	}
	var clientCAs *reload.Pool
	if o.ClientCAFile != "" {
		if clientCAs, err = reload.NewPool(reload.PoolConfig{File: o.ClientCAFile, Logger: in.agent.log}); err != nil {
			return err
		}
		in.follow("client-ca", clientCAs)
	}
	listener, err := net.Listen("tcp", o.Serve)
	if err != nil {
		return badAddress(err)
	}
	config := reload.ServerConfig(from.pair, clientCAs)
	config.NextProtos = []string{"http/1.1"}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, r *http.Request) {
		// Each request takes a handshake, so none is admitted on the strength of an old CA.
		w.Header().Set("Connection", "close")
		httpserver.OK(w, r)
	})
	in.add(&part{close: func() { _ = listener.Close() }, run: func(ctx context.Context) error {
		return httpserver.Serve(ctx, in.agent.log, tls.NewListener(listener, config), mux)
	}})
	return nil
}
