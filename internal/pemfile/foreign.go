package pemfile

import (
	"bytes"
	"crypto/x509/pkix"
	"encoding/asn1"
	"strings"
)

// The object identifier that a PKCS #7 file with certificates starts with.
const signedData = "\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x07"

// decodeText returns data as text, or says what it is instead.
func decodeText(data []byte) (string, error) {
	if advice := binaryAdvice(data); advice != "" {
		return "", foreign(formatError(advice))
	}
	text, err := Text(data)
	switch plain := strings.ReplaceAll(text, "\x00", ""); {
	// A marker's dashes in UTF-8 or in the other byte order, read as UTF-16.
	case strings.Contains(text, "\u2d2d\u2d2d") || strings.Contains(text, "\u2d00\u2d00"):
		return "", formatError("it starts as UTF-16 and goes on in another encoding; save each part as UTF-8, and join them again")
	case err == nil && plain == text:
		return text, nil
	case !strings.Contains(text, "-\x00"):
		return "", formatError("not PEM text: it has zero bytes, so all or a part of it is binary or was never written")
	case strings.Contains(text, dashes):
		return "", formatError("it starts as UTF-8 and goes on in another encoding; save each part as UTF-8, and join them again")
	}
	return "", formatError("not PEM text: it has zero bytes; save it as UTF-8, or as UTF-16 with a byte-order mark")
}

// binaryAdvice names the binary formats that people bring in place of PEM.
func binaryAdvice(data []byte) string {
	if bytes.HasPrefix(data, []byte("\xfe\xed\xfe\xed")) || bytes.HasPrefix(data, []byte("\xce\xce\xce\xce")) {
		return "a Java key store, not PEM; export its certificates with: keytool -list -rfc -keystore FILE > certs.pem"
	}
	const version3 = "\x02\x01\x03"
	_, rest, isCertificate := outline(data)
	switch first := firstElement(data); {
	case isCertificate && len(bytes.TrimSpace(rest)) == 0:
		return "a certificate in DER, not PEM; convert it with: openssl x509 -inform DER -in FILE -out cert.pem"
	case isCertificate && bytes.Contains(rest, []byte(dashes)):
		return "a certificate in DER, joined to PEM; convert the DER file alone with openssl x509 -inform DER, and join them again"
	case isCertificate:
		return "certificates in DER, not PEM; convert them with: openssl storeutl -certs -out certs.pem FILE"
	case first == "":
	case parseKey(data) != nil:
		return "a private key in DER, not PEM; convert it with: openssl pkey -inform DER -in FILE -out key.pem"
	case isEncryptedKey(data):
		return "an encrypted private key in DER; convert it with: openssl pkey -inform DER -in FILE -out plain.key"
	case strings.HasPrefix(first, version3):
		return "a PKCS #12 archive, not PEM; convert it with: openssl pkcs12 -nodes -in FILE -out pair.pem"
	case first[0] == asn1.TagOID:
		return "PKCS #7 in DER, not PEM; convert it with: openssl pkcs7 -inform DER -print_certs -in FILE -out certs.pem"
	}
	return ""
}

// firstElement returns what follows the header of an ASN.1 sequence, or "". It
// also takes the indefinite length that Windows and Java write.
func firstElement(data []byte) string {
	if len(data) < 2 || data[0] != 0x30 {
		return ""
	}
	header := 2 + max(int(data[1])-0x80, 0)
	return string(data[min(header, len(data)):])
}

// isEncryptedKey looks for the shape of PKCS #8: an algorithm, then the secret.
func isEncryptedKey(der []byte) bool {
	var key struct {
		Algorithm pkix.AlgorithmIdentifier
		Secret    []byte
	}
	_, err := asn1.Unmarshal(der, &key)
	return err == nil
}

// refuseBlock names the blocks that hold certificates in another form.
func refuseBlock(b block, onlyBlock bool) error {
	// Windows labels PKCS #7 as CERTIFICATE.
	isPKCS7 := b.label == "PKCS7" || b.label == "CMS" || strings.HasPrefix(firstElement(b.der), signedData)
	convert := "openssl pkcs7 -print_certs -in FILE -out certs.pem"
	if b.label == "CMS" {
		convert = "openssl cms -cmsout -noout -inform PEM -in FILE -certsout certs.pem"
	}
	switch {
	case isPKCS7 && onlyBlock:
		return foreign(lineError(b.line, "this is PKCS #7; convert it with: "+convert))
	case isPKCS7:
		return foreign(lineError(b.line, "this is PKCS #7 among other blocks; move it to a file of its own, and put in its place the result of: "+convert))
	case b.label == "PKCS12":
		return foreign(lineError(b.line, "this is PKCS #12 in base64; decode the block, and convert it with: openssl pkcs12 -nodes -in FILE -out pair.pem"))
	case b.label == "TRUSTED CERTIFICATE":
		return foreign(lineError(b.line, "the certificate has OpenSSL trust settings, which can also forbid a CA; "+
			"to trust every certificate in the file, convert it with: openssl storeutl -certs -out certs.pem FILE"))
	case strings.HasSuffix(b.label, "CERTIFICATE") && !b.isCertificate():
		return lineError(b.line, "the certificate has an unknown label; it should be BEGIN CERTIFICATE")
	}
	return nil
}
