package api

import (
	"cmp"
	"slices"
)

const (
	defaultPageSize = 100
	maxPageSize     = 1000
)

type pageRequest interface {
	GetPageSize() uint32
	GetPageToken() string
}

func pageSize(req interface{ GetPageSize() uint32 }) int {
	return int(min(cmp.Or(req.GetPageSize(), defaultPageSize), maxPageSize))
}

// pageOf returns one page of items, which must be sorted by key, and the next page's token.
func pageOf[Item any](req pageRequest, items []Item, key func(Item) string) (page []Item, next string) {
	items = slices.DeleteFunc(items, func(item Item) bool { return key(item) <= req.GetPageToken() })
	if size := pageSize(req); len(items) > size {
		return items[:size], key(items[size-1])
	}
	return items, ""
}
