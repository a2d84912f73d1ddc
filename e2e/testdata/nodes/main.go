// Nodes runs the parts of "certrotor agent --report --ca-from" for many nodes in
// one process. Each argument is a node's folder, which has the node's name.
package main

import (
	"context"
	"flag"
	"log"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/cluster/fleet"
	"github.com/certrotor/certrotor/node"
	"github.com/certrotor/certrotor/trust"
)

// A lateSource spreads a new bundle over time. Thousands of nodes that share
// the control plane's cores would time out if all made their handshakes at once.
type lateSource struct {
	*trust.Syncer
	delay time.Duration
}

func (s lateSource) Bundle() []byte {
	time.Sleep(s.delay)
	return s.Syncer.Bundle()
}

func main() {
	spread := flag.Duration("spread", time.Second, "time over which the nodes take up a bundle")
	flag.Parse()
	logger := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))
	running, ctx := errgroup.WithContext(context.Background())
	for _, dir := range flag.Args() {
		host, err := node.New(node.Config{Name: filepath.Base(dir), Dir: dir, Kubeconfig: filepath.Join(dir, "kubeconfig"), FollowCAs: true, Logger: logger})
		if err != nil {
			log.Fatal(err)
		}
		asNode := func() (*rest.Config, error) { return host.RESTConfig(), nil }
		cas, err := trust.New(trust.Config{Sources: []trust.Source{"configmap:kube-system/ca-bundle/ca.crt"}, Cluster: asNode, Logger: logger})
		if err != nil {
			log.Fatal(err)
		}
		member := fleet.NewMember(fleet.MemberConfig{Node: host, Dir: dir, Report: true, CAs: lateSource{cas, rand.N(*spread)}, Logger: logger})
		for _, run := range []func(context.Context) error{host.Run, cas.Run, member.Run} {
			running.Go(func() error { return run(ctx) })
		}
	}
	log.Fatal(running.Wait())
}
