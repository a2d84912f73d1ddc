package csr

import (
	"bytes"
	"cmp"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"errors"
	"fmt"
	"math"
	"net"
	"net/url"
	"slices"
	"strings"
	"time"
	"unicode"

	certv1 "k8s.io/api/certificates/v1"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/names"
)

// A Spec says who is to sign a certificate, what for and for how long.
type Spec struct {
	// SignerName is a domain and a path, such as kubernetes.io/kubelet-serving.
	SignerName string
	// Usages may be empty for a built-in signer. Digital signature is added, and
	// key encipherment exactly when the key is RSA, unless ExactUsages is set.
	Usages []certv1.KeyUsage
	// ExactUsages asks for Usages as they are, for an approver that compares the set.
	ExactUsages bool
	// Lifetime is the one to ask for, of at least ten minutes. Zero leaves it to the signer.
	Lifetime time.Duration

	// Labels and Annotations go on the request object, for approvers to select on.
	// Other ones make another request, so keep them the same across restarts.
	Labels, Annotations map[string]string
	// NamePrefix starts the object's name, as a GenerateName would, and a hash follows it.
	// The default is "certrotor-" and the common name.
	NamePrefix string
}

// Validate reports what the API server would refuse.
func (s Spec) Validate() error {
	const shortest, longest = 10 * time.Minute, math.MaxInt32 * time.Second
	if err := csrobject.CheckSignerName(s.SignerName); err != nil {
		return err
	}
	switch {
	case s.Lifetime != 0 && (s.Lifetime < shortest || s.Lifetime > longest):
		return fmt.Errorf("lifetime %v is out of the API's range; ask for 10 minutes to 68 years", s.Lifetime)
	case s.ExactUsages && len(s.Usages) == 0:
		return errors.New("exact usages are asked for, but none is named")
	case len(validation.IsDNS1123Subdomain(s.NamePrefix+strings.Repeat("0", 2*hashBytes))) > 0:
		return fmt.Errorf("the name prefix %q cannot start an object's name; use up to 237 lower-case letters, digits, dashes and dots", s.NamePrefix)
	case len(s.purposes()) == 0:
		return fmt.Errorf("signer %q has no default usage; name one, such as %q", s.SignerName, certv1.UsageServerAuth)
	}
	_, _, err := csrobject.Usages(s.Usages)
	problems := append(metavalidation.ValidateLabels(s.Labels, field.NewPath("labels")),
		apivalidation.ValidateAnnotations(s.Annotations, field.NewPath("annotations"))...)
	return errors.Join(err, problems.ToAggregate())
}

func (s Spec) purposes() []certv1.KeyUsage {
	switch {
	case len(s.Usages) > 0:
		return s.Usages
	case s.SignerName == certv1.KubeletServingSignerName:
		return []certv1.KeyUsage{certv1.UsageServerAuth}
	case s.SignerName == certv1.KubeAPIServerClientKubeletSignerName || s.SignerName == certv1.KubeAPIServerClientSignerName:
		return []certv1.KeyUsage{certv1.UsageClientAuth}
	}
	return nil
}

// UsagesFor returns the usages that a request with this key asks for, each once.
// They are sorted, unless they are exact.
func (s Spec) UsagesFor(key crypto.PublicKey) []certv1.KeyUsage {
	if s.ExactUsages {
		var usages []certv1.KeyUsage
		for _, usage := range s.Usages {
			if !slices.Contains(usages, usage) { // The API refuses a repeat.
				usages = append(usages, usage)
			}
		}
		return usages
	}
	usages := slices.DeleteFunc(slices.Clone(s.purposes()), func(u certv1.KeyUsage) bool { return u == certv1.UsageKeyEncipherment })
	usages = append(usages, certv1.UsageDigitalSignature)
	if _, isRSA := key.(*rsa.PublicKey); isRSA {
		usages = append(usages, certv1.UsageKeyEncipherment)
	}
	slices.Sort(usages)
	return slices.Compact(usages)
}

// A KeyType is an algorithm and a size. The zero KeyType means P256.
type KeyType string

// The key types.
const (
	P256    KeyType = "p256"
	P384    KeyType = "p384"
	RSA2048 KeyType = "rsa2048"
	RSA3072 KeyType = "rsa3072"
	RSA4096 KeyType = "rsa4096"
	Ed25519 KeyType = "ed25519"
)

// Validate reports an error for an unknown KeyType.
func (t KeyType) Validate() error {
	switch t {
	case "", P256, P384, RSA2048, RSA3072, RSA4096, Ed25519:
		return nil
	}
	return fmt.Errorf("key type %q is unknown; use p256, p384, rsa2048, rsa3072, rsa4096 or ed25519", string(t))
}

// Generate returns a new key.
func (t KeyType) Generate() (crypto.Signer, error) {
	switch t {
	case "", P256:
		return ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	case P384:
		return ecdsa.GenerateKey(elliptic.P384(), rand.Reader)
	case RSA2048:
		return rsa.GenerateKey(rand.Reader, 2048)
	case RSA3072:
		return rsa.GenerateKey(rand.Reader, 3072)
	case RSA4096:
		return rsa.GenerateKey(rand.Reader, 4096)
	case Ed25519:
		_, key, err := ed25519.GenerateKey(rand.Reader)
		return key, err
	}
	return nil, t.Validate()
}

// A Template is the names to ask for. Order, duplicates, empty entries, the
// case of DNS names and a final dot make no difference.
type Template struct {
	Subject        pkix.Name
	DNSNames       []string
	IPAddresses    []net.IP
	URIs           []*url.URL
	EmailAddresses []string
	// Verbatim sends DNSNames, URIs and EmailAddresses unchecked and as they are spelled, and leaves it to the signer to judge them.
	Verbatim bool
	// RawSubject, a DER name, is sent as it is in place of Subject.
	RawSubject []byte
	// ExtraExtensions are sent as they are. Signers may leave them out, as the built-in ones do.
	ExtraExtensions []pkix.Extension
}

// Normalize returns a copy with each name once, sorted and in one spelling. It
// reports a name that a certificate cannot hold, and a Template without any.
func (t Template) Normalize() (Template, error) {
	subject, subjectErr := t.subject()
	extensions, extensionsErr := cloneExtensions(t.ExtraExtensions)
	if err := cmp.Or(subjectErr, extensionsErr); err != nil {
		return Template{}, err
	}
	clean := Template{Subject: subject, RawSubject: slices.Clone(t.RawSubject), ExtraExtensions: extensions, Verbatim: t.Verbatim}
	if t.Verbatim {
		clean.DNSNames, clean.URIs, clean.EmailAddresses = withoutZero(t.DNSNames), withoutZero(t.URIs), withoutZero(t.EmailAddresses)
		t.DNSNames, t.URIs, t.EmailAddresses = nil, nil, nil
	}
	for _, name := range withoutZero(t.DNSNames) {
		host, isWildcard := strings.CutPrefix(name, "*.")
		host, err := names.HostName(host)
		if err != nil {
			return Template{}, fmt.Errorf("%q is not a valid DNS name", name)
		}
		if isWildcard {
			host = "*." + host
		}
		clean.DNSNames = append(clean.DNSNames, host)
	}
	for _, ip := range t.IPAddresses {
		if len(ip) > 0 && ip.To16() == nil {
			return Template{}, fmt.Errorf("%v is not a valid IP address", ip)
		} else if len(ip) > 0 {
			clean.IPAddresses = append(clean.IPAddresses, slices.Clone(ip.To16()))
		}
	}
	for _, uri := range t.URIs {
		if uri == nil || uri.String() == "" {
			continue
		}
		parsed, err := url.Parse(uri.String())
		if err != nil || !parsed.IsAbs() || !isPlainASCII(uri.String()) {
			return Template{}, fmt.Errorf("%q is not an absolute URI in ASCII", uri.Redacted())
		}
		if parsed.Host != "" && slices.Contains(strings.Split(parsed.Host, "."), "") {
			return Template{}, fmt.Errorf("the host of %q has a stray dot", uri.Redacted())
		}
		clean.URIs = append(clean.URIs, parsed)
	}
	for _, address := range withoutZero(t.EmailAddresses) {
		if !strings.Contains(strings.Trim(address, "@"), "@") || !isPlainASCII(address) {
			return Template{}, fmt.Errorf("%q is not an email address in ASCII", address)
		}
		clean.EmailAddresses = append(clean.EmailAddresses, names.Email(address))
	}
	clean.DNSNames = distinct(clean.DNSNames, strings.Compare)
	clean.IPAddresses = distinct(clean.IPAddresses, func(a, b net.IP) int { return bytes.Compare(a, b) })
	clean.URIs = distinct(clean.URIs, func(a, b *url.URL) int { return strings.Compare(a.String(), b.String()) })
	clean.EmailAddresses = distinct(clean.EmailAddresses, strings.Compare)
	if len(clean.Names()) == 0 {
		return Template{}, errors.New("the template is empty: give it a subject or a name")
	}
	return clean, nil
}

// Names lists the subject's attributes and the other names, sorted, as in
// "CN=node-1" and "DNS:node-1.test". A raw subject and each extra extension
// add an entry that starts with "DER:". Templates with equal Names ask for the same.
func (t Template) Names() []string {
	var raw []string
	if len(t.RawSubject) > 0 {
		t.Subject, _ = t.subject()
		raw = append(raw, fmt.Sprintf("%ssubject:%.8x", csrobject.RawName, sha256.Sum256(t.RawSubject)))
	}
	for _, e := range t.ExtraExtensions {
		raw = append(raw, fmt.Sprintf("%s%s:%.8x", csrobject.RawName, e.Id, sha256.Sum256(fmt.Appendf(nil, "%t %x", e.Critical, e.Value))))
	}
	return distinct(append(raw, names.Of(&x509.Certificate{
		Subject: t.Subject, DNSNames: t.DNSNames, IPAddresses: t.IPAddresses, URIs: t.URIs, EmailAddresses: t.EmailAddresses,
	})...), strings.Compare)
}

func distinct[T any](list []T, compare func(a, b T) int) []T {
	slices.SortFunc(list, compare)
	return slices.CompactFunc(list, func(a, b T) bool { return compare(a, b) == 0 })
}

func withoutZero[T comparable](list []T) []T {
	var zero T
	return slices.DeleteFunc(slices.Clone(list), func(item T) bool { return item == zero })
}

func isPlainASCII(text string) bool {
	return !strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r >= unicode.MaxASCII })
}

// subject returns a clean copy of the subject, or the attributes of the raw one.
func (t Template) subject() (pkix.Name, error) {
	if len(t.RawSubject) > 0 {
		var sequence pkix.RDNSequence
		if rest, err := asn1.Unmarshal(t.RawSubject, &sequence); err != nil || len(rest) > 0 {
			return pkix.Name{}, errors.New("the raw subject is not a name in DER")
		}
		var name pkix.Name
		name.FillFromRDNSequence(&sequence)
		name.Names, name.ExtraNames = nil, name.Names
		return name, nil
	}
	name := t.Subject
	for _, list := range []*[]string{
		&name.Country, &name.Organization, &name.OrganizationalUnit, &name.Locality, &name.Province, &name.StreetAddress, &name.PostalCode,
	} {
		*list = distinct(withoutZero(*list), strings.Compare)
	}
	name.Names, name.ExtraNames = nil, slices.Clone(name.ExtraNames)
	if _, err := asn1.Marshal(name.ToRDNSequence()); err != nil {
		return pkix.Name{}, fmt.Errorf("a certificate cannot hold the subject %q: %w", name, err)
	}
	return name, nil
}

// cloneExtensions sorts its copy, so that their order makes no other request.
func cloneExtensions(extensions []pkix.Extension) (clean []pkix.Extension, err error) {
	for _, e := range extensions {
		if _, err := asn1.Marshal(e); err != nil {
			return nil, fmt.Errorf("the extension %q: %w", e.Id, err)
		}
		if slices.ContainsFunc(clean, func(other pkix.Extension) bool { return other.Id.Equal(e.Id) }) {
			return nil, fmt.Errorf("the extension %s is there twice", e.Id)
		}
		clean = append(clean, pkix.Extension{Id: slices.Clone(e.Id), Critical: e.Critical, Value: slices.Clone(e.Value)})
	}
	slices.SortFunc(clean, func(a, b pkix.Extension) int { return slices.Compare(a.Id, b.Id) })
	return clean, nil
}
