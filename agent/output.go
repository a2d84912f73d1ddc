package agent

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/certrotor/certrotor/internal/agent/deliver"
	"github.com/certrotor/certrotor/keys"
	"github.com/certrotor/certrotor/reload"
)

// Output hands a certificate to other programs. It never holds up a rotation.
// The zero Output does nothing.
type Output struct {
	// Dir gets tls.crt and tls.key, which switch together. Their Mode is 0600
	// if zero, and their Group is a name or a number.
	Dir   string
	Mode  fs.FileMode
	Group string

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
}

func (o Output) delivers() bool { return o.Dir != "" || len(o.Commands) > 0 || o.PIDFile != "" }

func (o Output) validate(provider keys.Provider) error {
	switch {
	case o.Dir != "" && provider != nil:
		return errors.New("a key in a TPM or another key provider cannot be copied to an output folder; drop one of the two")
	case o.Mode&0o002 != 0:
		return fmt.Errorf("the mode %#o would let everyone replace the key; write it in octal, like 0o640", uint32(o.Mode))
	case o.HookTimeout < 0 || o.HookRetries != nil && *o.HookRetries < 0:
		return errors.New("the hooks' time limit and retries cannot be negative")
	case o.ClientCAFile != "" && o.Serve == "":
		return errors.New("a client CA file needs an address to serve on")
	}
	_, err := o.deliveryConfig()
	return cmp.Or(err, o.validateAddress())
}

func (o Output) claims() (claims []string) {
	if o.Dir != "" {
		claims = append(claims, claimPath(filepath.Join(o.Dir, deliver.CertName)), claimPath(filepath.Join(o.Dir, deliver.KeyName)))
	}
	if o.Serve != "" {
		claims = append(claims, "the address "+o.Serve)
	}
	return claims
}

func (o Output) deliveryConfig() (config deliver.Config, err error) {
	config = deliver.Config{
		Dir: o.Dir, Mode: cmp.Or(o.Mode, 0o600), Timeout: cmp.Or(o.HookTimeout, 30*time.Second), Retries: *cmp.Or(o.HookRetries, new(5)),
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

func (o Output) open(a *Agent, p *parts, from source) error {
	if err := o.openDelivery(a, p, from); err != nil {
		return err
	}
	return o.openServer(a, p, from)
}

func (o Output) openDelivery(a *Agent, p *parts, from source) error {
	config, err := o.deliveryConfig()
	if err != nil || !o.delivers() {
		return err
	}
	config.Source, config.Name, config.Logger = from.pair, from.name, a.log.With("certificate", from.name)
	config.CertFile, config.KeyFile, config.Keys, config.Marker = from.certFile, from.keyFile, from.keys, from.marker
	if p.delivery, err = deliver.New(config); err != nil {
		return fmt.Errorf("the output folder: %w", err)
	}
	p.tasks, p.closers = append(p.tasks, p.delivery.Run), append(p.closers, p.delivery.Close)
	p.readiness = append(p.readiness, p.delivery.Written)
	p.metrics = append(p.metrics, func(label string) prometheus.Collector {
		return labelled(label, health("delivery_healthy", "0 while --out-dir cannot be written, and after a hook has been given up.", p.delivery.Err))
	})
	if len(p.certificates) > 0 {
		p.certificates[0].problems = append(p.certificates[0].problems, p.delivery.Err)
	}
	return nil
}
