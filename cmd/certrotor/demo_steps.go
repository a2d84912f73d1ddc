package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/wallclock"
)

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
	config, err := (&operatorFlags{kubeconfig: s.kubeconfig}).restConfig()
	if err != nil {
		return err
	}
	conn, err := kube.Connect(config)
	if err != nil {
		return err
	}
	defer conn.CloseIdle()
	nodes, err := kube.Nodes().On(conn, "")
	if err == nil {
		_, err = nodes.Get(ctx, demoNode, metav1.GetOptions{})
	}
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
