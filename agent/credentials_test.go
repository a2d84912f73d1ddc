package agent

import (
	"testing"

	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/test/testpki"
)

type tokenCredentials string

func (c tokenCredentials) RESTConfig() (*rest.Config, error) {
	return &rest.Config{Host: "https://api.invalid", BearerToken: string(c)}, nil
}

// funcCredentials cannot be a map's key.
type funcCredentials func() (*rest.Config, error)

func (f funcCredentials) RESTConfig() (*rest.Config, error) { return f() }

func TestOnlyEqualCredentialsShareAConn(t *testing.T) {
	a := new(Agent)
	first := testpki.Must(a.connect(tokenCredentials("a")))
	for _, other := range []Credentials{tokenCredentials("a"), tokenCredentials("b"), funcCredentials(tokenCredentials("a").RESTConfig)} {
		if shared := testpki.Must(a.connect(other)) == first; shared != (other == tokenCredentials("a")) {
			t.Errorf("%v shares it: %v", other, shared)
		}
	}
}
