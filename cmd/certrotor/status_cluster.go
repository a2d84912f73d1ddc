package main

import (
	"context"
	"path/filepath"
	"sync"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/agent/inspect"
	"github.com/certrotor/certrotor/internal/agent/kubelet"
	"github.com/certrotor/certrotor/internal/kubeconfig"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/node"
	"github.com/certrotor/certrotor/store"
)

// diagnoseAll fails only for credentials that the user named.
func (f *statusFlags) diagnoseAll(ctx context.Context, path string, findings []inspect.Finding) error {
	if files, oneFile := store.Named(path); oneFile {
		path = files.Dir
	}
	connect := sync.OnceValues(func() (*rest.Config, error) { return f.credentials(path) })
	var asking errgroup.Group
	asking.SetLimit(16)
	for i := range findings {
		if f.offline || !findings[i].NeedsDiagnosis() {
			continue
		}
		asking.Go(func() error {
			config, err := connect()
			if err != nil {
				return err
			}
			return findings[i].Diagnose(ctx, config)
		})
	}
	err := asking.Wait()
	if f.operator == (operatorFlags{}) {
		return nil
	}
	return err
}

func (f *statusFlags) credentials(dir string) (*rest.Config, error) {
	if f.operator == (operatorFlags{}) {
		for _, file := range []string{filepath.Join(dir, "kubeconfig"), kubelet.Using(dir).Kubeconfig} {
			if config, err := nodeCredentials(dir, file); err == nil {
				return config, nil
			}
		}
	}
	return f.operator.restConfig()
}

// nodeCredentials takes only the server from a node's kubeconfig. The agent's
// user writes that file, and must not make root run a plugin or send a token.
func nodeCredentials(dir, path string) (*rest.Config, error) {
	file, err := kubeconfig.Read(path)
	if err != nil {
		return nil, err
	}
	config, err := file.Anonymous()
	if err != nil {
		return nil, err
	}
	config.CertFile = store.Config{Dir: dir, Prefix: node.ClientPrefix}.CurrentPath()
	config.KeyFile = config.CertFile
	// A key in a TPM fails here, so that the operator's own credentials are used.
	_, err = pemfile.LoadPair(config.CertFile, config.KeyFile)
	return config, err
}
