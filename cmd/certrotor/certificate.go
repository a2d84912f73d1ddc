package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/jitter"
	"github.com/certrotor/certrotor/keys"
)

// defaultDir is not the kubelet's: the kubelet takes no lock, so the two would overwrite each other.
func defaultDir() string {
	if runtime.GOOS == "windows" {
		return filepath.Join(cmp.Or(os.Getenv("ProgramData"), `C:\ProgramData`), "certrotor")
	}
	return "/var/lib/certrotor"
}

// certificateFlags say how agent and request make and keep a certificate.
type certificateFlags struct {
	dir, keyType string
	lifetime     time.Duration
	window       jitter.Window
	keep         int
}

func (f *certificateFlags) register(flags *pflag.FlagSet) {
	window := jitter.DefaultWindow()
	flags.StringVar(&f.dir, "cert-dir", defaultDir(), "`folder` for certificates and keys")
	flags.StringVar(&f.keyType, "key-type", string(csr.P256), "p256, p384, rsa2048, rsa3072, rsa4096, ed25519, tpm or tpm:PATH")
	durationVar(flags, &f.lifetime, "lifetime", 0, "lifetime to ask for, such as 30d; at least 10m (default: the signer's)")
	flags.Float64Var(&f.window.Threshold, "threshold", window.Threshold, "rotate when this `share` of the lifetime remains")
	flags.Float64Var(&f.window.Spread, "spread", window.Spread, "give or take this `share` of the lifetime")
	flags.IntVar(&f.keep, "keep", 3, "`number` of generations to keep of each certificate")
}

// validate refuses the zeros that the library would take for its defaults.
func (f *certificateFlags) validate(outDir string) error {
	keyType, provider := f.keys()
	switch {
	case provider != nil && outDir != "":
		return errors.New("--out-dir cannot hold a key of --key-type tpm, which never leaves the TPM; drop one")
	case keyType.Validate() != nil:
		return fmt.Errorf("%w, or tpm", keyType.Validate())
	case f.window == jitter.Window{}:
		return errors.New("--threshold 0 would rotate at expiry; use a share such as 0.2")
	case f.keep < 1:
		return errors.New("--keep must be at least 1")
	}
	return nil
}

// keys takes other spellings too, such as P-256 and RSA-2048.
func (f *certificateFlags) keys() (csr.KeyType, keys.Provider) {
	if device, named := parseTPM(f.keyType); named {
		return "", device
	}
	return csr.KeyType(strings.ToLower(strings.ReplaceAll(f.keyType, "-", ""))), nil
}
