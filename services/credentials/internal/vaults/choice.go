package vaults

import (
	"context"
	"log/slog"
	"path"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
)

// A deployment has one audit key, and one authority of each kind. A vault has no compare-and-set, so
// services that create one at the same time each write a candidate to its folder, and Redis decides
// between them. A service that dies leaves its candidate behind. The decision is therefore copied
// to the vault, under this prefix, where it survives the loss of Redis.
const choicePrefix = "chosen/"

// Candidates names a folder's records in order of preference, for when Redis names none.
func (p *Pair) Candidates(ctx context.Context, folder string) ([]string, error) {
	names, err := p.List(ctx, folder+"/")
	if err != nil {
		return nil, err
	}
	slices.Sort(names)
	var choice credentialsv1.ChoiceValue
	if err := p.Get(ctx, choicePrefix+folder, &choice); err != nil && status.Code(err) != codes.NotFound {
		return nil, err
	}
	if slices.Contains(names, choice.GetName()) {
		return []string{choice.GetName()}, nil
	}
	return names, nil
}

// SaveChoice records in the current vault that name is the record of its folder that is in use.
func (p *Pair) SaveChoice(ctx context.Context, name string) error {
	choiceName := choicePrefix + path.Dir(name)
	var choice credentialsv1.ChoiceValue
	if err := p.Current.Get(ctx, choiceName, &choice); (err != nil && status.Code(err) != codes.NotFound) || choice.GetName() == name {
		return err
	}
	return p.Put(ctx, choiceName, &credentialsv1.ChoiceValue{Name: name})
}

// TrySaveChoice is SaveChoice for readers, who must not depend on a vault that accepts writes.
// The next reader tries again.
func (p *Pair) TrySaveChoice(ctx context.Context, name string) {
	if err := p.SaveChoice(ctx, name); err != nil {
		slog.Warn("could not record in the vault which key is in use", "key", name, "error", err)
	}
}

// CopyChosen makes sure that the current vault has a record that is in use, and knows it to be.
func (p *Pair) CopyChosen(ctx context.Context, name string, tally *Tally) error {
	moved, err := p.Copy(ctx, name)
	tally.Add(moved)
	if err != nil {
		return err
	}
	return p.SaveChoice(ctx, name)
}
