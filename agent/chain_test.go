package agent_test

import (
	"testing"
	"time"

	"github.com/certrotor/certrotor/agent"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/agent/inspect"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/store"
)

func TestAnIntermediateThatExpiresFirstEndsTheCertificate(t *testing.T) {
	for remains, health := range map[time.Duration]inspect.Health{10 * time.Hour: inspect.Valid, -time.Second: inspect.Invalid} {
		h, intermediate := newHost(t, fake.Config{}), testpki.NewCA("root").Intermediate("short", testpki.Valid(-time.Hour, remains))
		leaf, end := intermediate.Leaf(), intermediate.TLS.Leaf.NotAfter
		files := store.Config{Dir: h.path("pki"), Prefix: "db"}
		testfiles.Write(files.CurrentPath(), leaf.Cert, intermediate.Cert, leaf.Key)

		for _, finding := range []inspect.Finding{testpki.Must(inspect.Store(files, time.Now())), testpki.Must(inspect.File(files.CurrentPath(), nil, time.Now()))} {
			if c := finding.Certificate; finding.Health != health || !c.NotAfter.Equal(end) || c.RotateAt.After(end) || !c.LeafNotAfter.Equal(leaf.TLS.Leaf.NotAfter) {
				t.Errorf("with %v left, status is %s: %+v", remains, finding.Health, c)
			}
		}

		db := serving("db")
		db.Credentials = kubeconfig(h.path("bootstrap"))
		h.Agent = testpki.Must(agent.New(agent.Config{Dir: files.Dir, Certificates: []agent.Certificate{db}, Logger: h.log.Logger()}))
		t.Cleanup(h.Close)
		if ready, valid := h.Ready() == nil, h.gauge("certificate_valid", "db") == 1; ready != (remains > 0) || valid != ready {
			t.Errorf("with %v left, ready is %v and valid is %v", remains, ready, valid)
		}
		if got := h.gauge("certificate_expiry_timestamp_seconds", "db"); got != float64(end.Unix()) {
			t.Errorf("the expiry metric is %v, want %v", got, end.Unix())
		}
	}
}
