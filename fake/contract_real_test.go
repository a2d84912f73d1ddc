//go:build e2e

package fake_test

import (
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// This also shows that a generated clientset is a csr.Client as it is.
func TestContractWithARealControlPlane(t *testing.T) {
	cluster := controlplane.Start(t, controlplane.Options{SigningDuration: 2 * time.Hour})
	cluster.Kubectl("apply", "--kustomize", "../deploy/bootstrap")
	release := version.MustParse(testpki.Must(cluster.Admin.ServerVersion()).GitVersion)
	runContract(t, party{
		requestAPI: cluster.Admin.CertificatesV1().CertificateSigningRequests(),
		roots:      cluster.CA.Pool(), setAddresses: cluster.SetAddresses,
		bootstrap: testpki.Must(clientcmd.BuildConfigFromFlags("", cluster.BootstrapKubeconfig())),

		nodesReadEachOther: release.LessThan(version.MajorMinor(1, 32)),
	})
}
