package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"strings"

	"github.com/spf13/cobra"
	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

type requestFlags struct {
	certificateFlags
	daemonFlags
	operator     operatorFlags
	name, signer string
	usages, uris []string
	template     csr.Template
}

func newRequestCommand(a *app) *cobra.Command {
	var f requestFlags
	cmd := &cobra.Command{
		Use:   "request --signer NAME",
		Short: "Keep one certificate valid, for any signer, subject and names",
		Example: `  # A client certificate for the API server, once
  certrotor request --signer kubernetes.io/kube-apiserver-client --common-name backup --cert-dir ./pki --once

  # A serving certificate from your own signer, for as long as this runs
  certrotor request --signer example.com/internal --usage "server auth" --dns db.example.com --ip 10.0.0.5 \
    --out-dir /etc/db/tls --exec "systemctl reload db"`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd.Context(), a.log) },
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&f.signer, "signer", "", "`name` of the signer, such as kubernetes.io/kube-apiserver-client (required)")
	flags.StringSliceVar(&f.usages, "usage", nil, "key `usage`, such as \"server auth\"; repeatable (default: that of a built-in signer)")
	flags.StringVar(&f.template.Subject.CommonName, "common-name", "", "the subject's common `name`")
	flags.StringArrayVar(&f.template.Subject.Organization, "organization", nil, "`name` of an organization in the subject; repeatable")
	flags.StringSliceVar(&f.template.DNSNames, "dns", nil, "DNS `name`; repeatable")
	flags.IPSliceVar(&f.template.IPAddresses, "ip", nil, "IP `address`; repeatable")
	flags.StringArrayVar(&f.uris, "uri", nil, "`URI`; repeatable")
	flags.StringSliceVar(&f.template.EmailAddresses, "email", nil, "email `address`; repeatable")
	flags.StringVar(&f.name, "name", "certificate", "keep the result as `NAME`-current.pem")
	f.operator.register(flags)
	f.certificateFlags.register(flags)
	f.daemonFlags.register(flags)
	return cmd
}

func (f *requestFlags) run(ctx context.Context, log *slog.Logger) error {
	config, err := f.managerConfig(log)
	if err != nil {
		return err
	}
	files, err := store.Open(f.files(f.name))
	if err != nil {
		return err
	}
	defer func() { _ = files.Close() }()
	config.Store = files
	m, err := manager.New(config)
	if err != nil {
		return err
	}
	d := daemon{log: log, tasks: []task{m.Run}, readiness: []func() error{func() error { _, err := m.GetCertificate(nil); return err }}}
	d.keep(f.name, f.certificate(f.name, m))
	return d.run(ctx, f.daemonFlags)
}

// managerConfig checks all that it can, so that a mistake leaves no folder behind.
func (f *requestFlags) managerConfig(log *slog.Logger) (manager.Config, error) {
	config := manager.Config{
		Spec: csr.Spec{SignerName: f.signer, Lifetime: f.lifetime}, Template: &f.template,
		KeyType: f.key(), Window: f.window, ClientFor: f.connect, Logger: log.With("certificate", f.name),
	}
	if f.signer == "" {
		return config, errors.New("--signer is required; name one, such as " + certv1.KubeAPIServerClientSignerName)
	}
	for _, usage := range f.usages {
		config.Spec.Usages = append(config.Spec.Usages, certv1.KeyUsage(strings.ToLower(strings.TrimSpace(usage))))
	}
	for _, text := range f.uris {
		uri, err := url.Parse(text)
		if err != nil {
			return config, fmt.Errorf("--uri %q is not a URI; write it like spiffe://example.com/db", text)
		}
		f.template.URIs = append(f.template.URIs, uri)
	}
	_, templateErr := f.template.Normalize()
	if err := errors.Join(config.Spec.Validate(), templateErr, config.KeyType.Validate(), f.window.Validate(), f.validate()); err != nil {
		return config, err
	}
	_, err := f.connect(nil)
	return config, err
}

// connect reads the credentials afresh, so that a replaced token works.
func (f *requestFlags) connect(*tls.Certificate) (csr.Client, error) {
	config, err := f.operator.restConfig()
	if err != nil {
		return nil, err
	}
	conn, err := kube.Connect(config)
	if err != nil {
		return nil, err
	}
	return kube.CSRs().On(conn, "")
}
