package rollover

import (
	"cmp"
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"time"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/authority"
	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/cluster/fleet"
	"github.com/certrotor/certrotor/internal/cluster/kubeadm"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/pemfile"
)

func idOf(ca authority.CA) string { return fleet.KeyID(ca.Cert) }

// A kept file has a CA with its key. It is renamed when the CA is retired, so that no record can lead back to that.
func keptFile(id string) string    { return kubeadm.StateDir + "/ca-" + id + ".pem" }
func retiredFile(id string) string { return kubeadm.StateDir + "/retired-" + id + ".pem" }

func (r *Rollover) keep(ca authority.CA) error { return r.writeCA(keptFile(idOf(ca)), ca) }

func (r *Rollover) writeCA(file string, ca authority.CA) error {
	key, err := pemfile.EncodeKey(ca.Key)
	if err != nil {
		return err
	}
	return r.Write(file, append(pemfile.EncodeCertificates(ca.Cert.Raw), key...), 0o600)
}

// loadCAs reads those that the record names.
func (r *Rollover) loadCAs() (err error) {
	load := func(id string) (authority.CA, error) {
		return authority.Load(r.Path(keptFile(id)), r.Path(keptFile(id)))
	}
	if r.record.Done[r.name] >= len(steps) {
		r.to, err = r.CA()
		return err
	}
	from, fromErr := load(r.record.From)
	to, err := load(r.record.To)
	if err := cmp.Or(fromErr, err); err != nil {
		return fmt.Errorf("the ConfigMap kube-system/%s names a CA that this host does not have: %w", kubeadm.RolloverRecord, err)
	}
	r.from, r.to = from, to
	return nil
}

func (r *Rollover) hasOnly(id string) bool {
	trusted, _ := pemfile.Load(r.Path(kubeadm.CAFile))
	return len(trusted.Certificates) == 1 && fleet.KeyID(trusted.Certificates[0]) == id
}

func (r *Rollover) hasCross() bool { return disk.Exists(r.Path(kubeadm.CrossFile)) }

func loadNew(certFile, keyFile string) (authority.CA, error) {
	ca, err := authority.Load(certFile, keyFile)
	if err != nil {
		return ca, err
	}
	rsaKey, isRSA := ca.Cert.PublicKey.(*rsa.PublicKey)
	switch {
	case time.Now().Before(ca.Cert.NotBefore):
		return ca, fmt.Errorf("%s is not valid yet; check the clock of the host that made it", certFile)
	case chain.NearsItsEnd(ca.Cert):
		return ca, fmt.Errorf("%s ends at %s; make one that lasts longer", certFile, ca.Cert.NotAfter.Format(time.RFC3339))
	case isRSA && rsaKey.N.BitLen() < 2048 || !isRSA && ca.Cert.PublicKeyAlgorithm != x509.ECDSA:
		return ca, fmt.Errorf("%s has a key that kubeadm cannot use, or a weak one; use ECDSA, or RSA of 2048 bits or more", certFile)
	}
	return ca, nil
}

// makeLike returns a CA for ten years, as kubeadm makes it. Its name differs from the old one's, since some clients find an issuer by that alone.
func makeLike(old authority.CA) (_ authority.CA, err error) {
	var key crypto.Signer
	if public, isRSA := old.Cert.PublicKey.(*rsa.PublicKey); isRSA {
		key, err = rsa.GenerateKey(rand.Reader, max(public.N.BitLen(), 2048))
	} else {
		key, err = csr.P256.Generate()
	}
	if err != nil {
		return authority.CA{}, err
	}
	return authority.New("kubernetes-"+time.Now().UTC().Format("20060102-150405"), key, 10*365*24*time.Hour)
}

// checkCross fails for an old CA with a path length of zero, or with other constraints that the chain would break.
func checkCross(from, to authority.CA) error {
	cross, crossErr := from.CrossSign(to.Cert)
	leaf, err := to.SignClient(pkix.Name{CommonName: probeUser}, to.Key.Public(), time.Minute)
	if err := cmp.Or(crossErr, err); err != nil {
		return err
	}
	_, err = leaf.Verify(x509.VerifyOptions{
		Roots: chain.Pool([]*x509.Certificate{from.Cert}), Intermediates: chain.Pool([]*x509.Certificate{cross}), KeyUsages: leaf.ExtKeyUsage,
	})
	return err
}
