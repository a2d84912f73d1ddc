package node

import (
	"context"
	"crypto/tls"
	"regexp"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/kubeconfig"
)

// A bootstrapReading is the bootstrap kubeconfig with its credentials. Its file is nil if it cannot be read.
type bootstrapReading struct {
	file  *kubeconfig.File
	token string
	pair  *tls.Certificate
}

func (n *Node) readBootstrap() *bootstrapReading {
	file, err := kubeconfig.Read(n.config.BootstrapKubeconfig)
	if err != nil {
		return new(bootstrapReading)
	}
	token, _ := file.Token()
	pair, _ := file.Pair()
	return &bootstrapReading{file, token, pair}
}

// supersedeBootstrap follows a change of the files. An approver judges a request
// by who filed it, so new credentials make a new request.
func (n *Node) supersedeBootstrap() {
	old := n.enrolment.tried.Load()
	if old == nil || !n.isBootstrapping() {
		return
	}
	now := n.readBootstrap()
	if now.file == nil || old.file != nil && old.file.SameAddress(now.file) && old.file.SameUser(now.file) && old.token == now.token && samePair(old.pair, now.pair) {
		n.client.Retry()
		return
	}
	n.enrolment.tried.Store(now)
	n.client.Supersede()
}

// filedWithAnotherToken finds a bootstrap token that was replaced while the node was not running.
func filedWithAnotherToken(ctx context.Context, l *link, name string) bool {
	const tokenUser = "system:bootstrap:"
	token, _ := l.route.Load().Token()
	id := regexp.MustCompile(`^([a-z0-9]{6})\.[a-z0-9]{16}$`).FindStringSubmatch(token)
	if id == nil {
		return false
	}
	found, err := l.requests.List(ctx, metav1.ListOptions{FieldSelector: listwatch.ByName(name)})
	if err != nil || len(found.Items) != 1 || csrobject.IsDecided(&found.Items[0]) {
		return false
	}
	filer, isToken := strings.CutPrefix(found.Items[0].Spec.Username, tokenUser)
	return isToken && filer != id[1]
}
