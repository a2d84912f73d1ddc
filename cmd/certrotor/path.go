package main

import (
	"fmt"
	"os"

	"github.com/spf13/pflag"

	"github.com/certrotor/certrotor/internal/agent/control"
	"github.com/certrotor/certrotor/keys/tpm"
	"github.com/certrotor/certrotor/store"
)

// pathFlags find the certificates for status and renew.
type pathFlags struct {
	dir, configPath string
	given           *pflag.FlagSet
}

func (f *pathFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.dir, "cert-dir", defaultDir(), "`folder` to use when there is no PATH")
	flags.StringVar(&f.configPath, "config", "", "take that folder from the agent's configuration `file`")
	f.given = flags
}

func (f *pathFlags) path(args []string) (string, error) {
	if len(args) > 0 {
		return args[0], nil
	}
	if f.configPath == "" || f.given.Changed("cert-dir") {
		return f.dir, nil
	}
	var settings agentSettings
	_, err := readConfigFile(f.configPath, settings.flagSet(), nil)
	return settings.dir, err
}

// storesAt returns the certificates in a folder, the one that a current file belongs to, or none for any other file.
func storesAt(path string) ([]store.Config, error) {
	all, err := findStores(path)
	for i := range all {
		all[i].Keys = tpm.Device{} // It decodes any TPM's keys, and touches none.
	}
	return all, err
}

func findStores(path string) ([]store.Config, error) {
	if files, ok := store.Named(path); ok {
		return []store.Config{files}, nil
	}
	info, err := os.Stat(path)
	if err != nil {
		return nil, fmt.Errorf("%w; name the agent's --cert-dir", err)
	}
	if !info.IsDir() {
		return nil, nil
	}
	return control.Find(path)
}
