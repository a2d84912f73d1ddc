package inspect

import (
	"encoding/base64"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func TestEveryCertificateBelowAFolderIsListedOnceSoonestFirst(t *testing.T) {
	const day = 24 * time.Hour
	dir, ca, encode := t.TempDir(), testpki.NewCA("kubernetes", testpki.Valid(-400*day, 3000*day)), base64.StdEncoding.EncodeToString
	api, admin := ca.Leaf(testpki.Valid(-360*day, 5*day)), ca.Leaf(testpki.Valid(-day, 364*day))
	for file, data := range map[string][]byte{
		"pki/ca.crt": ca.Cert, "pki/ca.key": ca.Key, "pki/apiserver.crt": slices.Concat(api.Cert, ca.Cert), "pki/apiserver.key": api.Key,
		"pki/torn.crt": api.Cert[:200], "other/old.pem": ca.Leaf(testpki.Valid(-9*day, -day)).Cert, "manifests/etcd.yaml": []byte("kind: Pod"), ".hidden/a.crt": api.Cert,
		"admin.conf": fmt.Appendf(nil, "current-context: a\ncontexts: [{name: a, context: {cluster: c, user: u}}]\n"+
			"clusters: [{name: c, cluster: {server: 'https://localhost', certificate-authority-data: %s}}]\n"+
			"users: [{name: u, user: {client-certificate-data: %s, client-key-data: %s}}]\n", encode(ca.Cert), encode(admin.Cert), encode(admin.Key)),
	} {
		testpki.Must(0, os.MkdirAll(filepath.Dir(filepath.Join(dir, file)), 0o700))
		testfiles.Write(filepath.Join(dir, file), data)
	}
	var got []string
	for _, f := range SoonestFirst(testpki.Must(Path(dir, time.Now()))) {
		got = append(got, fmt.Sprintf("%s: %s: %s", filepath.ToSlash(strings.TrimPrefix(f.Name, dir)), f.Health, f.RenewedBy))
		if f.Certificate != nil && !f.Certificate.RotateAt.IsZero() {
			t.Errorf("%s has a rotation time, and nothing rotates it", f.Name)
		}
	}
	if want := []string{
		"/pki/torn.crt: invalid: ", "/other/old.pem: invalid: nobody known", "/pki/apiserver.crt: attention: nobody, but for kubeadm upgrade; run certrotor adopt",
		"/admin.conf (user u): valid: nobody, but for kubeadm upgrade; run certrotor adopt", "/pki/ca.crt: valid: nobody; certrotor rollover replaces it",
	}; !slices.Equal(got, want) {
		t.Error(strings.Join(got, "\n"))
	}
}

func TestAStoreInKubeadmsFolderHidesNoCertificate(t *testing.T) {
	const day = 24 * time.Hour
	dir, ca := t.TempDir(), testpki.NewCA("kubernetes", testpki.Valid(-400*day, 3000*day))
	pki, api, client := filepath.Join(dir, "pki"), ca.Leaf(testpki.Valid(-366*day, -day)), ca.Leaf(testpki.Valid(-day, 364*day))
	testpki.Must(0, os.Mkdir(pki, 0o700))
	for file, data := range map[string][]byte{
		"ca.crt": ca.Cert, "apiserver.crt": api.Cert, "apiserver.key": api.Key, "kubelet.crt": api.Cert,
		"kubelet-client-current.pem": slices.Concat(client.Cert, client.Key), "kubelet-client-2020-01-01-00-00-00.pem": slices.Concat(api.Cert, api.Key),
	} {
		testfiles.Write(filepath.Join(pki, file), data)
	}
	for _, path := range []string{dir, pki} {
		var got []string
		for _, f := range slices.DeleteFunc(testpki.Must(Path(path, time.Now())), Finding.Unconfirmed) {
			got = append(got, fmt.Sprint(filepath.Base(f.File), " ", f.Health == Invalid))
		}
		if want := []string{"kubelet-client-current.pem false", "apiserver.crt true", "ca.crt false"}; !slices.Equal(got, want) {
			t.Errorf("%s: got the files and whether they are invalid as %q, want %q", path, got, want)
		}
	}
}
