package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/pflag"

	"github.com/certrotor/certrotor/internal/agent/control"
	"github.com/certrotor/certrotor/store"
)

// pathFlags find the certificates for status and renew.
type pathFlags struct {
	dir string
}

func (f *pathFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.dir, "cert-dir", defaultDir(), "`folder` to use when there is no PATH")
}

func (f *pathFlags) path(args []string) string {
	if len(args) > 0 {
		return args[0]
	}
	return f.dir
}

// storesAt returns the certificates in a folder, the one that a current file belongs to, or none for any other file.
func storesAt(path string) ([]store.Config, error) {
	if prefix, ok := strings.CutSuffix(filepath.Base(path), "-current.pem"); ok {
		return []store.Config{{Dir: filepath.Dir(path), Prefix: prefix}}, nil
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
