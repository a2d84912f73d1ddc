package csr

import (
	"crypto/x509/pkix"
	"encoding/asn1"
	"errors"
	"fmt"
	"slices"
	"strings"
)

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
		*list = distinct(slices.DeleteFunc(slices.Clone(*list), func(value string) bool { return value == "" }), strings.Compare)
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
