package controlplane

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"

	"github.com/certrotor/certrotor/internal/test/testpki"
)

const auditPolicy = `
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [ResponseStarted, ResponseComplete]
rules:
- {level: None, users: [controller, "system:apiserver"]}
- {level: Metadata}
`

// Calls lists the API requests that user has made, each as "verb resource".
func (c *Cluster) Calls(user string) []string { return c.CallsByUser()[user] }

// CallsByUser is Calls for every user.
func (c *Cluster) CallsByUser() map[string][]string {
	calls := map[string][]string{}
	for line := range bytes.Lines(testpki.Must(os.ReadFile(filepath.Join(c.Dir, "audit.log")))) {
		var event struct {
			Verb      string
			User      struct{ Username string }
			ObjectRef struct{ Resource string }
		}
		// The last line may be half written.
		if json.Unmarshal(line, &event) == nil {
			calls[event.User.Username] = append(calls[event.User.Username], event.Verb+" "+event.ObjectRef.Resource)
		}
	}
	return calls
}
