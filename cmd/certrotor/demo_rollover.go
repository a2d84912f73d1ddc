package main

import (
	"cmp"
	"context"
	"errors"
	"io"
	"log/slog"
	"path/filepath"
	"strings"
	"time"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/fleet"
	"github.com/certrotor/certrotor/internal/pemfile"
)

// demoBundle is the file in the demo's folder from which the agent follows the CAs.
const demoBundle = "published-ca.crt"

func (s *story) write(name string, data []byte) error {
	return disk.Writer{}.WriteFile(filepath.Join(s.dir, name), data, 0o600)
}

func (s *story) rollover(ctx context.Context) error {
	s.cluster.Configure(fake.Config{Decide: fake.ApproveAll})
	next, err := pemfile.ParseBundle(s.cluster.AddCA())
	if err := cmp.Or(err, s.write("admin.kubeconfig", s.server.AdminKubeconfig())); err != nil {
		return err
	}
	flags, log := fleetFlags{operator: operatorFlags{kubeconfig: filepath.Join(s.dir, "admin.kubeconfig")}}, slog.New(slog.DiscardHandler)
	gate := func(flag string, gates fleet.Gates, wait time.Duration) error {
		err := (&fleetStatusCommand{fleetFlags: flags, gates: gates, wait: wait, log: log}).run(ctx, io.Discard)
		s.say("operator", "fleet status "+flag+" new-ca.crt: "+map[bool]string{true: "the node complies", false: "the node does not comply"}[err == nil])
		return err
	}
	if err := gate("--trusts", fleet.Gates{Trusts: next.Certificates}, 0); err == nil {
		return errors.New("the node trusts a CA that is not published")
	}
	s.say("cluster", "publishes the old CA and a new one")
	if err := cmp.Or(s.write(demoBundle, s.cluster.CABundle()), gate("--trusts", fleet.Gates{Trusts: next.Certificates}, time.Minute)); err != nil {
		return err
	}
	s.say("cluster", "moves the signer and the API server to the new CA")
	s.cluster.SwitchCA()
	var output strings.Builder
	renew := fleetRenewCommand{fleetFlags: flags, unless: next.Certificates, limits: fleet.RolloutLimits{Rate: 1, Timeout: time.Minute}}
	if err := renew.run(ctx, &output, log); err != nil {
		return err
	}
	lines := strings.Split(strings.TrimSpace(output.String()), "\n")
	s.say("operator", "fleet renew --all --unless-issued-by new-ca.crt: "+lines[len(lines)-1])
	if err := gate("--issued-by", fleet.Gates{IssuedBy: next.Certificates}, time.Minute); err != nil {
		return err
	}
	s.say("cluster", "retires the old CA")
	s.cluster.RetireCAs()
	if err := cmp.Or(s.write(demoBundle, s.cluster.CABundle()), s.handshake("localhost"), s.readOwnNode(ctx)); err != nil {
		return err
	}
	s.say("handshake", "localhost verifies under the new CA alone, and the kubeconfig works; nothing has restarted")
	return nil
}
