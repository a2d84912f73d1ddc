package main

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/certrotor/certrotor/agent"
	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/agent/deliver"
	"github.com/certrotor/certrotor/jitter"
	"github.com/certrotor/certrotor/keys"
	"github.com/certrotor/certrotor/trust"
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

// outputFlags hand the certificate to another program.
type outputFlags struct {
	serve, clientCA    string
	outDir             string
	mode, owner, group string
	cas, formats       []string
	passwordFile       string
	commands           []string
	pidFile, signal    string
	hookTimeout        time.Duration
	retries            int
}

func (f *outputFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.serve, "serve", "", "answer /healthz over HTTPS with the certificate on this `host:port`")
	flags.StringVar(&f.clientCA, "client-ca-file", "", "make --serve require a client certificate from a CA in this `file`")
	flags.StringVar(&f.outDir, "out-dir", "", "also write tls.crt and tls.key, which switch together, in this `folder`")
	flags.StringArrayVar(&f.cas, "out-ca", nil, "also write ca.crt, there or in --secret, from this `source` of certrotor trust; repeatable")
	flags.StringSliceVar(&f.formats, "out-format", nil, "further `format`: combined for tls-combined.pem, or pkcs12 for keystore.p12 and truststore.p12; repeatable")
	flags.StringVar(&f.passwordFile, "out-password-file", "", "`file` with the password for pkcs12")
	flags.StringVar(&f.mode, "out-mode", "0600", "octal `mode` of the files that have the key")
	flags.StringVar(&f.owner, "out-owner", "", "`user` who owns the files, by name or number")
	flags.StringVar(&f.group, "out-group", "", "`group` of the files, by name or number")
	flags.StringArrayVar(&f.commands, "exec", nil, "run this shell `command` after each change, with the facts in CERT_ variables; repeatable")
	flags.StringVar(&f.pidFile, "pid-file", "", "signal the process in this `file` after each change")
	flags.StringVar(&f.signal, "signal", "HUP", "`name` of the signal for --pid-file")
	durationVar(flags, &f.hookTimeout, "hook-timeout", 30*time.Second, "time limit for each try of --exec")
	flags.IntVar(&f.retries, "hook-retries", 5, "`number` of retries for --exec and --pid-file")
}

func (f *outputFlags) hasOutput() bool {
	return f.serve != "" || f.outDir != "" || len(f.cas) > 0 || len(f.commands) > 0 || f.pidFile != ""
}

// output words each mistake in terms of the flags.
func (f *outputFlags) output() (agent.Output, error) {
	mode, err := parseMode(f.mode)
	output := agent.Output{
		Dir: f.outDir, Mode: mode, Group: f.group, Commands: f.commands, PIDFile: f.pidFile, Signal: f.signal,
		HookTimeout: f.hookTimeout, HookRetries: new(f.retries), Serve: f.serve, ClientCAFile: f.clientCA,
		Owner: f.owner, PasswordFile: f.passwordFile,
	}
	for _, source := range f.cas {
		output.CAs = append(output.CAs, trust.Source(source))
	}
	for _, format := range f.formats {
		output.Formats = append(output.Formats, agent.Format(strings.ToLower(format)))
	}
	switch {
	case err != nil:
		return output, fmt.Errorf("--out-mode %q %w", f.mode, err)
	case f.outDir == "" && (f.group != "" || mode != 0o600):
		return output, errors.New("--out-mode and --out-group need --out-dir")
	case f.outDir == "" && (f.owner != "" || len(f.formats) > 0):
		return output, errors.New("--out-owner and --out-format need --out-dir")
	case slices.Contains(output.Formats, agent.PKCS12) != (f.passwordFile != ""):
		return output, errors.New("--out-format pkcs12 and --out-password-file need each other")
	case f.hookTimeout <= 0 || f.retries < 0:
		return output, errors.New("--hook-timeout must be above zero, and --hook-retries at least zero")
	case f.clientCA != "" && f.serve == "":
		return output, errors.New("--client-ca-file needs --serve")
	}
	if _, err := deliver.UserID(f.owner); err != nil {
		return output, fmt.Errorf("--out-owner: %w", err)
	}
	if _, err := deliver.GroupID(f.group); err != nil {
		return output, fmt.Errorf("--out-group: %w", err)
	}
	if _, err := deliver.Signal(f.signal, f.pidFile); err != nil && f.pidFile != "" {
		return output, fmt.Errorf("--pid-file: %w", err)
	}
	return output, nil
}

// parseMode reads octal. Without a leading zero it takes only the usual modes, since Kubernetes writes 0640 as 416.
func parseMode(text string) (fs.FileMode, error) {
	mode, err := strconv.ParseUint(strings.TrimPrefix(text, "0o"), 8, 9)
	isUsual := regexp.MustCompile(`^[4-7][04-7][045]$`).MatchString(text) && text[0] >= text[1] && text[1] >= text[2]
	decimal, decimalErr := strconv.ParseUint(text, 10, 9)
	switch {
	case !strings.HasPrefix(text, "0") && !isUsual && decimalErr == nil && decimal&0o400 != 0:
		return 0, fmt.Errorf("may be decimal, as Kubernetes writes modes; write it in octal with a leading zero, which would be %#o", decimal)
	case err != nil || mode&0o400 == 0:
		return 0, errors.New("is not a mode that the owner can read; write it like 0640")
	case mode&0o002 != 0:
		return 0, errors.New("would let everyone replace the key; write it like 0640")
	}
	return fs.FileMode(mode), nil
}
