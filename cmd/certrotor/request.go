package main

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/agent"
	"github.com/certrotor/certrotor/csr"
)

// requestFlags are also an entry of certificates in the configuration file.
type requestFlags struct {
	certificateFlags
	outputFlags
	operator                        operatorFlags
	name, secret                    string
	spec                            csr.Spec
	usages, uris                    []string
	labels, annotations             []string
	secretLabels, secretAnnotations []string
	template                        csr.Template
}

func newRequestCommand(a *app) *cobra.Command {
	var f requestFlags
	var d daemon
	cmd := &cobra.Command{
		Use:   "request --signer NAME",
		Short: "Keep one certificate valid, for any signer, subject and names",
		Example: `  # A client certificate for the API server, once
  certrotor request --signer kubernetes.io/kube-apiserver-client --common-name backup --cert-dir ./pki --once

  # A serving certificate and its CAs from certrotor sign, for as long as this runs
  certrotor request --signer example.com/internal --usage "server auth" --dns db.example.com \
    --out-dir /etc/db/tls --out-ca configmap:pki/internal-ca/ca.crt --out-owner db --exec "systemctl reload db"`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if f.secret != "" && !cmd.Flags().Changed("cert-dir") {
				f.dir = "" // A pod may have no disk.
			}
			certificate, err := f.certificate()
			if err := cmp.Or(err, d.validate()); err != nil {
				return err
			}
			certificate.Credentials, d.log = f.operator.credentials(), a.log
			return d.run(cmd.Context(), agent.Config{Dir: certificate.Dir, Certificates: []agent.Certificate{certificate}})
		},
	}
	f.register(cmd.Flags())
	d.register(cmd.Flags())
	return cmd
}

func (f *requestFlags) register(flags *pflag.FlagSet) {
	flags.SortFlags = false
	flags.StringVar(&f.spec.SignerName, "signer", "", "`name` of the signer, such as kubernetes.io/kube-apiserver-client (required)")
	flags.StringSliceVar(&f.usages, "usage", nil, "key `usage`, such as \"server auth\"; repeatable (default: that of a built-in signer)")
	flags.BoolVar(&f.spec.ExactUsages, "exact-usages", false, "ask for --usage alone, without digital signature and key encipherment")
	flags.StringVar(&f.template.Subject.CommonName, "common-name", "", "the subject's common `name`")
	flags.StringArrayVar(&f.template.Subject.Organization, "organization", nil, "`name` of an organization in the subject; repeatable")
	flags.StringSliceVar(&f.template.DNSNames, "dns", nil, "DNS `name`; repeatable")
	flags.IPSliceVar(&f.template.IPAddresses, "ip", nil, "IP `address`; repeatable")
	flags.StringArrayVar(&f.uris, "uri", nil, "`URI`; repeatable")
	flags.StringSliceVar(&f.template.EmailAddresses, "email", nil, "email `address`; repeatable")
	flags.StringSliceVar(&f.labels, "label", nil, "`KEY=VALUE` label for the CSR; repeatable")
	flags.StringArrayVar(&f.annotations, "annotation", nil, "`KEY=VALUE` annotation for the CSR; repeatable")
	flags.StringVar(&f.spec.NamePrefix, "request-prefix", "", "`text` that starts the CSR's name (default: certrotor- and the common name)")
	flags.StringVar(&f.name, "name", "certificate", "keep the result as `NAME`-current.pem")
	flags.StringVar(&f.secret, "secret", "", "keep the result in the Secret `NAMESPACE/NAME`, in place of --cert-dir; replicas can share it")
	flags.StringSliceVar(&f.secretLabels, "secret-label", nil, "`KEY=VALUE` label for that Secret; repeatable")
	flags.StringArrayVar(&f.secretAnnotations, "secret-annotation", nil, "`KEY=VALUE` annotation for that Secret; repeatable")
	f.operator.register(flags)
	f.certificateFlags.register(flags)
	f.outputFlags.register(flags)
}

func (f *requestFlags) certificate() (c agent.Certificate, err error) {
	c = agent.Certificate{Name: f.name, Spec: f.spec, Template: f.template, Window: f.window, Dir: f.dir, Keep: f.keep, Credentials: f.operator.ifGiven()}
	c.Spec.Lifetime = f.lifetime
	c.KeyType, c.Keys = f.keys()
	if f.spec.SignerName == "" {
		return c, errors.New("--signer is required; name one, such as " + certv1.KubeAPIServerClientSignerName)
	}
	if f.secret != "" {
		c.Secret.Namespace, c.Secret.Name, _ = strings.Cut(f.secret, "/")
		if c.Secret.Namespace == "" || c.Secret.Name == "" {
			return c, fmt.Errorf("--secret %q is not NAMESPACE/NAME", f.secret)
		}
	}
	for _, usage := range f.usages {
		c.Spec.Usages = append(c.Spec.Usages, certv1.KeyUsage(strings.ToLower(usage)))
	}
	for _, text := range f.uris {
		uri, err := url.Parse(text)
		if err != nil {
			return c, fmt.Errorf("--uri %q is not a URI; write it like spiffe://example.com/db", text)
		}
		c.Template.URIs = append(c.Template.URIs, uri)
	}
	if c.Spec.Labels, err = parsePairs("--label", f.labels); err != nil {
		return c, err
	}
	if c.Spec.Annotations, err = parsePairs("--annotation", f.annotations); err != nil {
		return c, err
	}
	if c.SecretLabels, err = parsePairs("--secret-label", f.secretLabels); err != nil {
		return c, err
	}
	if c.SecretAnnotations, err = parsePairs("--secret-annotation", f.secretAnnotations); err != nil {
		return c, err
	}
	c.Output, err = f.output()
	return c, cmp.Or(err, f.validate(f.outDir))
}

func parsePairs(flag string, texts []string) (map[string]string, error) {
	if len(texts) == 0 {
		return nil, nil
	}
	pairs := map[string]string{}
	for _, text := range texts {
		key, value, found := strings.Cut(text, "=")
		if !found {
			return nil, fmt.Errorf("%s %q is not KEY=VALUE", flag, text)
		}
		if earlier, repeated := pairs[key]; repeated && earlier != value {
			return nil, fmt.Errorf("%s gives %q two values", flag, key)
		}
		pairs[key] = value
	}
	return pairs, nil
}
