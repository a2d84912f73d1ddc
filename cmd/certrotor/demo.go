package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"
	certv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/agent"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/cluster/fleet"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/trust"
)

func newDemoCommand(a *app) *cobra.Command {
	var verbose bool
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Watch the agent work, with no cluster",
		Long: `Watch the agent bootstrap, follow its addresses, rotate and move to a new CA, in about 15 seconds.

The real agent runs against a fake cluster on loopback, in a temporary folder.`,
		Example: "  certrotor demo\n  certrotor demo --verbose",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			log := slog.New(slog.DiscardHandler)
			if verbose {
				log = a.log
			}
			return runDemo(cmd.Context(), cmd.OutOrStdout(), log)
		},
	}
	cmd.Flags().BoolVarP(&verbose, "verbose", "v", false, "also show the agent's log")
	return cmd
}

func runDemo(ctx context.Context, out io.Writer, log *slog.Logger) error {
	dir, err := os.MkdirTemp("", "certrotor-demo")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	api, apiErr := net.Listen("tcp", "127.0.0.1:0")
	serving, servingErr := net.Listen("tcp", "127.0.0.1:0")
	if err := errors.Join(apiErr, servingErr); err != nil {
		return fmt.Errorf("the demo needs two ports on loopback: %w", err)
	}
	cluster := fake.New(fake.Config{})
	cluster.SetAddresses(demoNode)
	server := cluster.Serve(api)
	defer server.Close()

	_ = serving.Close() // The agent opens this port itself.
	host := agent.Node{Output: agent.Output{Serve: serving.Addr().String()}, Report: true, CAFrom: []trust.Source{trust.Source("file:" + filepath.Join(dir, demoBundle))}}
	host.Name, host.Kubeconfig, host.BootstrapKubeconfig = demoNode, filepath.Join(dir, "kubeconfig"), filepath.Join(dir, "bootstrap.kubeconfig")
	s := story{out: out, start: time.Now(), cluster: cluster, server: server, dir: dir, addr: serving.Addr().String(), kubeconfig: host.Kubeconfig}
	if err := errors.Join(s.write("bootstrap.kubeconfig", server.BootstrapKubeconfig()), s.write(demoBundle, cluster.CABundle())); err != nil {
		return err
	}
	running, err := agent.New(agent.Config{Dir: dir, Node: &host, Logger: log})
	if err != nil {
		return err
	}
	ctx, stop := context.WithTimeoutCause(ctx, time.Minute, errors.New("a minute has passed"))
	defer stop()
	return runTasks(ctx,
		running.Run,
		func(ctx context.Context) error { defer stop(); return s.tell(ctx) },
	)
}

const (
	demoNode     = "demo-node"
	demoLifetime = 15 * time.Second
)

// A story plays the cluster's part in the demo, and watches the agent from outside.
type story struct {
	out                   io.Writer
	start                 time.Time
	cluster               *fake.Cluster
	server                *fake.Server
	dir, addr, kubeconfig string
	// served is the certificate of the latest handshake that verified.
	served *x509.Certificate
}

func (s *story) tell(ctx context.Context) error {
	for i, chapter := range []struct {
		title string
		play  task
	}{
		{"Bootstrap: an empty folder, a token, and a Node without addresses", s.bootstrap},
		{"The first serving certificate", s.firstCertificate},
		{"The addresses change", s.addressChange},
		{"A timed rotation, between 70% and 90% of the lifetime", s.rotation},
		{"The cluster's CA rolls over", s.rollover},
	} {
		_, _ = fmt.Fprintf(s.out, "%d. %s\n", i+1, chapter.title)
		if err := chapter.play(ctx); err != nil {
			return fmt.Errorf("the demo stopped: %w", err)
		}
		_, _ = fmt.Fprintln(s.out)
	}
	_, err := fmt.Fprintf(s.out, "6 certificates took %d requests. For a real cluster, see: certrotor agent --help\n", len(s.cluster.Requests()))
	return err
}

func (s *story) say(who, what string) {
	_, _ = fmt.Fprintf(s.out, "  %5.2fs  %-9s  %s\n", time.Since(s.start).Seconds(), who, what)
}

func (s *story) bootstrap(ctx context.Context) error {
	if err := s.approveNext(ctx); err != nil {
		return err
	}
	if err := await(ctx, func() error { return s.readOwnNode(ctx) }); err != nil {
		return err
	}
	s.say("handshake", "the new kubeconfig's client certificate reads the Node from the API")
	return s.expectRefusal("localhost")
}

func (s *story) firstCertificate(ctx context.Context) error {
	if err := s.gain(ctx, "localhost"); err != nil {
		return err
	}
	return s.expectRefusal("127.0.0.1")
}

func (s *story) addressChange(ctx context.Context) error {
	s.cluster.Configure(fake.Config{Lifetime: demoLifetime})
	s.say("cluster", fmt.Sprint("signs for ", demoLifetime, " from now on"))
	return s.gain(ctx, "localhost", "127.0.0.1")
}

func (s *story) rotation(ctx context.Context) error {
	old, handshakes := s.served, 0
	for ; s.served.Equal(old); handshakes++ {
		if request := s.undecided(); request != nil {
			used := time.Since(old.NotBefore).Seconds() / old.NotAfter.Sub(old.NotBefore).Seconds()
			s.say("agent", fmt.Sprintf("finds the certificate due at %.0f%% of its lifetime", 100*used))
			if err := s.approveNext(ctx); err != nil {
				return err
			}
		}
		if err := s.handshake("localhost"); err != nil {
			return err
		}
		wallclock.Sleep(ctx, 20*time.Millisecond)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	s.say("handshake", fmt.Sprintf("localhost verifies with serial %.8s; none of %d handshakes failed on the way", s.served.SerialNumber.Text(16), handshakes))
	return nil
}

// gain gives the Node these addresses, of which the last is new.
func (s *story) gain(ctx context.Context, addresses ...string) error {
	added := addresses[len(addresses)-1]
	s.say("cluster", "the Node gains "+added)
	s.cluster.SetAddresses(demoNode, addresses...)
	if err := s.approveNext(ctx); err != nil {
		return err
	}
	if err := await(ctx, func() error { return s.handshake(added) }); err != nil {
		return err
	}
	for _, host := range addresses {
		if err := s.handshake(host); err != nil {
			return err
		}
		s.say("handshake", fmt.Sprintf("%s verifies with serial %.8s", host, s.served.SerialNumber.Text(16)))
	}
	return nil
}

func (s *story) undecided() *certv1.CertificateSigningRequest {
	for _, request := range s.cluster.Requests() {
		if len(request.Status.Conditions) == 0 {
			return request
		}
	}
	return nil
}

func (s *story) approveNext(ctx context.Context) error {
	return await(ctx, func() error {
		request := s.undecided()
		if request == nil {
			return errors.New("the agent made no request")
		}
		asked, err := csrobject.Parse(request.Spec.Request)
		if err != nil {
			return err
		}
		what := "a client certificate"
		if hosts := names.Of(&x509.Certificate{DNSNames: asked.DNSNames, IPAddresses: asked.IPAddresses}); len(hosts) > 0 {
			what = hosts.String()
		}
		s.say("agent", fmt.Sprintf("asks for %s, as %s", what, request.Spec.Username))
		s.say("cluster", "approves and signs "+request.Name)
		return s.cluster.Approve(request.Name)
	})
}

func (s *story) readOwnNode(ctx context.Context) error {
	conn, err := (&operatorFlags{kubeconfig: s.kubeconfig}).dial()
	if err != nil {
		return err
	}
	defer conn.CloseIdle()
	_, err = kube.Nodes().On(conn, "").Get(ctx, demoNode, metav1.GetOptions{})
	return err
}

func (s *story) handshake(host string) error {
	conn, err := tls.DialWithDialer(&net.Dialer{Timeout: 5 * time.Second}, "tcp", s.addr, &tls.Config{RootCAs: s.cluster.Roots(), ServerName: host})
	if err != nil {
		return err
	}
	s.served = conn.ConnectionState().PeerCertificates[0]
	_ = conn.Close()
	return nil
}

func (s *story) expectRefusal(host string) error {
	if err := s.handshake(host); err == nil {
		return fmt.Errorf("the agent serves %s, which its Node does not have", host)
	}
	s.say("handshake", host+" fails, as it should: the Node does not have it")
	return nil
}

// await returns nil as soon as try does.
func await(ctx context.Context, try func() error) error {
	for {
		err := try()
		if err == nil {
			return nil
		}
		wallclock.Sleep(ctx, 2*time.Millisecond)
		if ctx.Err() != nil {
			return fmt.Errorf("%w: %w", context.Cause(ctx), err)
		}
	}
}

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
