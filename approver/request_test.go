package approver_test

import (
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/pem"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/internal/test/testpki"
)

// An edit changes an honest request of node-1, for its name and its IP.
type edit func(*draft)

func addExtension[T any](id asn1.ObjectIdentifier, value T) edit {
	return func(d *draft) {
		d.ExtraExtensions = append(d.ExtraExtensions, pkix.Extension{Id: id, Value: testpki.Must(asn1.Marshal(value))})
	}
}

func addAltName(name asn1.RawValue) edit {
	own := asn1.RawValue{Class: asn1.ClassContextSpecific, Tag: 2, Bytes: []byte("node-1")}
	return addExtension(asn1.ObjectIdentifier{2, 5, 29, 17}, []asn1.RawValue{own, name})
}

func altName(tag int, compound bool, content string) asn1.RawValue {
	return asn1.RawValue{Class: asn1.ClassContextSpecific, Tag: tag, IsCompound: compound, Bytes: []byte(content)}
}

func addUsage(usage certv1.KeyUsage) edit {
	return func(d *draft) { d.object.Spec.Usages = append(d.object.Spec.Usages, usage) }
}

func lifetime(d time.Duration) edit {
	return func(r *draft) { r.object.Spec.ExpirationSeconds = new(int32(d.Seconds())) }
}

func curve(c elliptic.Curve) edit {
	return func(d *draft) { d.key = testpki.Must(ecdsa.GenerateKey(c, rand.Reader)) }
}

func TestRulesForTheRequestItself(t *testing.T) {
	const day = 24 * time.Hour
	var (
		keyUsage, constraints = asn1.ObjectIdentifier{2, 5, 29, 15}, asn1.ObjectIdentifier{2, 5, 29, 19}
		extendedUsage         = asn1.ObjectIdentifier{2, 5, 29, 37}
		server, client        = asn1.ObjectIdentifier{1, 3, 6, 1, 5, 5, 7, 3, 1}, asn1.ObjectIdentifier{1, 3, 6, 1, 5, 5, 7, 3, 2}
		commonName            = asn1.ObjectIdentifier{2, 5, 4, 3}
	)
	for want, cases := range map[string]map[string]edit{
		approved: {
			"as it is":         func(*draft) {},
			"P-384":            curve(elliptic.P384()),
			"Ed25519":          func(d *draft) { d.key = ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)) },
			"RSA-2048":         func(d *draft) { d.key = testpki.Must(rsa.GenerateKey(rand.Reader, 2048)) },
			"key encipherment": addUsage(certv1.UsageKeyEncipherment),
			"ten minutes":      lifetime(10 * time.Minute),
			"a leap year":      lifetime(366 * day),
			"a DNS name alone": func(d *draft) { d.IPAddresses = nil },
			"an IP alone":      func(d *draft) { d.DNSNames = nil },
			"a name twice":     func(d *draft) { d.DNSNames = []string{"node-1", "node-1"} },
			"IPv4 in 16 bytes": addAltName(altName(7, false, strings.Repeat("\x00", 10)+"\xff\xff\x0a\x00\x00\x01")),
			"not a CA":         addExtension(constraints, struct{}{}),
			"serving key uses": addExtension(keyUsage, asn1.BitString{Bytes: []byte{0b1010_0000}, BitLength: 3}),
			"server auth":      addExtension(extendedUsage, []asn1.ObjectIdentifier{server}),
			"a key identifier": addExtension(asn1.ObjectIdentifier{2, 5, 29, 14}, []byte{1, 2, 3}),
		},
		"Denied WrongRequester": {
			"a bootstrap token":    func(d *draft) { d.user, d.groups = "system:bootstrap:abcdef", []string{"system:bootstrappers"} },
			"an administrator":     func(d *draft) { d.user, d.groups = "admin", []string{"system:masters", "system:nodes"} },
			"another node":         func(d *draft) { d.user = "system:node:node-2" },
			"another letter case":  func(d *draft) { d.user = "system:node:Node-1" },
			"outside system:nodes": func(d *draft) { d.groups = []string{"system:nodes2"} },
			"a node without a name": func(d *draft) {
				d.user, d.Subject.CommonName = "system:node:", "system:node:"
			},
			"a bare common name": func(d *draft) { d.Subject.CommonName = "node-1" },
		},
		"Denied WrongSubject": {
			"no organization":     func(d *draft) { d.Subject.Organization = nil },
			"other organization":  func(d *draft) { d.Subject.Organization = []string{"system:masters"} },
			"two organizations":   func(d *draft) { d.Subject.Organization = []string{"system:nodes", "system:masters"} },
			"organizational unit": func(d *draft) { d.Subject.OrganizationalUnit = []string{"ops"} },
			"an unknown attribute": func(d *draft) {
				d.Subject.ExtraNames = []pkix.AttributeTypeAndValue{{Type: asn1.ObjectIdentifier{1, 2, 3}, Value: 7}}
			},
			"two common names": func(d *draft) {
				d.Subject.ExtraNames = []pkix.AttributeTypeAndValue{{Type: commonName, Value: "admin"}, {Type: commonName, Value: d.user}}
			},
		},
		"Denied WrongUsages": {
			"client auth":            addUsage(certv1.UsageClientAuth),
			"cert sign":              addUsage(certv1.UsageCertSign),
			"any":                    addUsage(certv1.UsageAny),
			"no server auth":         func(d *draft) { d.object.Spec.Usages = d.object.Spec.Usages[:1] },
			"no digital signature":   func(d *draft) { d.object.Spec.Usages = d.object.Spec.Usages[1:] },
			"cert sign in PKCS #10":  addExtension(keyUsage, asn1.BitString{Bytes: []byte{0b1000_0100}, BitLength: 6}),
			"client use in PKCS #10": addExtension(extendedUsage, []asn1.ObjectIdentifier{server, client}),
		},
		"Denied WeakKey": {
			"P-224":    curve(elliptic.P224()),
			"RSA-1024": func(d *draft) { d.key = testpki.Must(rsa.GenerateKey(rand.Reader, 1024)) },
		},
		"Denied BadSignature":  {"SHA-1": func(d *draft) { d.SignatureAlgorithm = x509.ECDSAWithSHA1 }},
		"Denied WrongLifetime": {"a second too long": lifetime(366*day + time.Second), "sixty years": lifetime(60 * 365 * day)},
		"Denied WrongExtension": {
			"a CA":                   addExtension(constraints, struct{ IsCA bool }{true}),
			"unreadable constraints": addExtension(constraints, 1),
			"an unknown extension":   addExtension(asn1.ObjectIdentifier{1, 2, 3}, 1),
		},
		"Denied InvalidName": {
			"no name":             func(d *draft) { d.DNSNames, d.IPAddresses = nil, nil },
			"an email address":    func(d *draft) { d.EmailAddresses = []string{"root@node-1"} },
			"a URI":               func(d *draft) { d.URIs = []*url.URL{{Scheme: "spiffe", Host: "node-1"}} },
			"an otherName":        addAltName(altName(0, true, "\x06\x01\x2a\xa0\x03\x0c\x01x")),
			"a directoryName":     addAltName(altName(4, true, "\x30\x00")),
			"a registeredID":      addAltName(altName(8, false, "\x2a\x03")),
			"a constructed name":  addAltName(altName(2, true, "\x16\x0akubernetes")),
			"a wildcard":          func(d *draft) { d.DNSNames = []string{"*.node-1"} },
			"an empty name":       addAltName(altName(2, false, "")),
			"a zero byte":         func(d *draft) { d.DNSNames = []string{"kubernetes\x00.node-1"} },
			"a space":             func(d *draft) { d.DNSNames = []string{"node-1 "} },
			"two final dots":      func(d *draft) { d.DNSNames = []string{"node-1.."} },
			"an IP as a DNS name": func(d *draft) { d.DNSNames = []string{"10.0.0.1"} },
			"the unspecified IP":  func(d *draft) { d.IPAddresses = append(d.IPAddresses, []byte{0, 0, 0, 0}) },
		},
	} {
		for name, edit := range cases {
			t.Run(want+"/"+name, func(t *testing.T) {
				inScene(t, func(s *scene) {
					s.SetAddresses("node-1", "node-1", "10.0.0.1")
					s.config.AllowDNS = []string{"(?s).*"}
					s.start()
					d := newDraft("node-1", "node-1", "10.0.0.1")
					edit(d)
					s.want(d.file(s.Cluster), want)
				})
			})
		}
	}
}

// wantAfterEdit judges an honest request whose spec was changed after the API had checked it.
func wantAfterEdit(t *testing.T, want string, edit func(*certv1.CertificateSigningRequestSpec)) {
	inScene(t, func(s *scene) {
		s.SetAddresses("node-1", "node-1")
		name := s.ask("node-1", "node-1")
		s.config.Requests = editedList{s.CSRs(), edit}
		s.start()
		s.want(name, want)
	})
}

func TestDamagedRequestsAreDenied(t *testing.T) {
	type spec = certv1.CertificateSigningRequestSpec
	for name, test := range map[string]struct {
		want string
		edit func(*spec)
	}{
		"empty":      {"Denied MalformedRequest", func(s *spec) { s.Request = nil }},
		"not DER":    {"Denied MalformedRequest", func(s *spec) { s.Request = encodeRequest([]byte("hello")) }},
		"two blocks": {"Denied MalformedRequest", func(s *spec) { s.Request = slices.Repeat(s.Request, 2) }},
		"forged": {"Denied BadSignature", func(s *spec) {
			block, _ := pem.Decode(s.Request)
			block.Bytes[len(block.Bytes)-1]++
			s.Request = encodeRequest(block.Bytes)
		}},
		"a negative lifetime": {"Denied WrongLifetime", func(s *spec) { s.ExpirationSeconds = new(int32(-1)) }},
		"another signer":      {pending, func(s *spec) { s.SignerName = certv1.KubeAPIServerClientKubeletSignerName }},
	} {
		t.Run(name, func(t *testing.T) { wantAfterEdit(t, test.want, test.edit) })
	}
}

type attribute struct {
	ID     asn1.ObjectIdentifier
	Values []asn1.RawValue `asn1:"set"`
}

// withAttributes changes the attributes of a request, and signs it with a new key.
func withAttributes(text []byte, edit func([]attribute) []attribute) []byte {
	var request struct {
		Info struct {
			Version      int
			Subject, Key asn1.RawValue
			Attributes   []attribute `asn1:"tag:0"`
		}
		Algorithm pkix.AlgorithmIdentifier
		Signature asn1.BitString
	}
	block, _ := pem.Decode(text)
	testpki.Must(asn1.Unmarshal(block.Bytes, &request))
	key := ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	request.Info.Key = asn1.RawValue{FullBytes: testpki.Must(x509.MarshalPKIXPublicKey(key.Public()))}
	request.Info.Attributes = edit(request.Info.Attributes)
	request.Algorithm = pkix.AlgorithmIdentifier{Algorithm: asn1.ObjectIdentifier{1, 3, 101, 112}}
	request.Signature = asn1.BitString{Bytes: ed25519.Sign(key, testpki.Must(asn1.Marshal(request.Info))), BitLength: 8 * ed25519.SignatureSize}
	return encodeRequest(testpki.Must(asn1.Marshal(request)))
}

func TestExtensionsThatGoDoesNotReadAreDenied(t *testing.T) {
	// It is longer than the honest list, so DER sorts it second.
	hidden := asn1.RawValue{FullBytes: testpki.Must(asn1.Marshal([]pkix.Extension{{Id: asn1.ObjectIdentifier{2, 5, 29, 19}, Value: make([]byte, 64)}}))}
	for name, test := range map[string]struct {
		want string
		edit func([]attribute) []attribute
	}{
		"unchanged": {approved, func(list []attribute) []attribute { return list }},
		"a second value": {"Denied WrongExtension", func(list []attribute) []attribute {
			return []attribute{{list[0].ID, append(list[0].Values, hidden)}}
		}},
		"Microsoft's attribute": {"Denied WrongExtension", func(list []attribute) []attribute {
			return append(list, attribute{asn1.ObjectIdentifier{1, 3, 6, 1, 4, 1, 311, 2, 1, 14}, []asn1.RawValue{hidden}})
		}},
	} {
		t.Run(name, func(t *testing.T) {
			wantAfterEdit(t, test.want, func(s *certv1.CertificateSigningRequestSpec) { s.Request = withAttributes(s.Request, test.edit) })
		})
	}
}

func TestHostileTextStaysOutOfMessages(t *testing.T) {
	hostile := "\x1b[2J\r\nApproved" + strings.Repeat("x", 5000)
	for name, edit := range map[string]edit{
		"user":        func(d *draft) { d.user = "\u202e" + hostile },
		"common name": func(d *draft) { d.Subject.CommonName = "\u202e" + hostile },
		"DNS name":    func(d *draft) { d.DNSNames = []string{hostile} },
		"usage":       addUsage(certv1.KeyUsage(hostile)),
	} {
		t.Run(name, func(t *testing.T) {
			inScene(t, func(s *scene) {
				s.start()
				d := newDraft("node-1", "node-1")
				edit(d)
				message := s.conditions(d.file(s.Cluster))[0].Message
				if len(message) > 500 || strings.ContainsFunc(message, func(r rune) bool { return r < ' ' || r > '~' }) {
					t.Errorf("the message is %q", message)
				}
			})
		})
	}
}
