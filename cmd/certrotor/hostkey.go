package main

import (
	"cmp"
	"crypto"
	"errors"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/crypto/ssh"

	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/keys"
	"github.com/certrotor/certrotor/keys/tpm"
)

const hostKeyUsage = "`key` that identifies this host: a file, which is made if it is missing, or tpm:PATH"

func newHostsKeyCommand() *cobra.Command {
	var name string
	cmd := &cobra.Command{
		Use:   "key --host-key KEY",
		Short: "Print the public half of this host's key, and make the key if there is none",
		Example: `  certrotor hosts key --host-key /etc/ssh/ssh_host_ed25519_key
  certrotor hosts key --host-key tpm:/dev/tpmrm0`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if name == "" {
				return errors.New("--host-key is required; name a file, or tpm:" + tpm.DefaultPath)
			}
			key, err := openHostKey(name, hostkey.LoadOrCreate)
			if err := cmp.Or(err, keys.Check(key)); err != nil {
				return err
			}
			public, err := ssh.NewPublicKey(key.Public())
			if err != nil {
				return err
			}
			_, err = cmd.OutOrStdout().Write(ssh.MarshalAuthorizedKey(public))
			return err
		},
	}
	cmd.Flags().StringVar(&name, "host-key", "", hostKeyUsage)
	return cmd
}

// openHostKey leaves a TPM alone until its key is used.
func openHostKey(name string, load func(path string) (crypto.Signer, error)) (crypto.Signer, error) {
	if device, named := parseTPM(name); named {
		return device.HostKey(), nil
	}
	return load(name)
}

// parseTPM takes tpm and tpm:PATH.
func parseTPM(text string) (device tpm.Device, named bool) {
	scheme, path, _ := strings.Cut(text, ":")
	if !strings.EqualFold(scheme, "tpm") {
		return tpm.Device{}, false
	}
	return tpm.Device{Path: path}, true
}
